//! The collectives, each as a function that describes it and a method of [`Group`] that runs it.

use pml::{Holder, Rank};

use crate::op::{NoOperator, Operator};
use crate::schedule::Kind;
use crate::{Blocks, Collective, Group, InPlace, Input, Neighbours, Output, Result};

/// Each entry lists the generics other than `T` and `O`, and the arguments before and after the
/// output. A method borrows the output, since one that it owned would be dropped with the result in
/// it.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])+
        fn $name:ident[$($generics:tt)*](
            [$($before:ident: $before_type:ty),*] $output:ident [$($after:ident: $after_type:ty),*]
        ) -> $collective:ty $body:block
    )+) => {
        $(
            $(#[$doc])+
            #[inline(always)]
            pub fn $name<T, O: Output<T>, $($generics)*>(
                $($before: $before_type,)* $output: O, $($after: $after_type),*
            ) -> $collective $body
        )+

        /// # Blocking collectives
        ///
        /// Each [runs](Self::run) what the function of the same name describes.
        impl<H: Holder> Group<H> {
            /// Returns on no rank before every rank has called it.
            #[inline(always)]
            pub fn barrier(&mut self) -> Result<()> {
                self.run(&mut barrier())
            }

            $(
                $(#[$doc])+
                #[inline(always)]
                pub fn $name<T, O: Output<T> + ?Sized, $($generics)*>(
                    &mut self, $($before: $before_type,)* $output: &mut O, $($after: $after_type),*
                ) -> Result<()> {
                    self.run(&mut $name($($before,)* $output, $($after),*))
                }
            )+
        }
    };
}

/// Ends on no rank before every rank has started it.
#[inline(always)]
pub fn barrier() -> Collective<u8, InPlace, [u8; 0]> {
    moving(Kind::Barrier, InPlace, [])
}

#[inline(always)]
fn moving<T, I, O>(kind: Kind, input: I, output: O) -> Collective<T, I, O> {
    Collective::new(kind, input, output, None::<NoOperator>)
}

collectives! {
    /// Copies the `buffer` of `root` to that of every other rank.
    fn broadcast[]([] buffer [root: Rank]) -> Collective<T, InPlace, O> {
        moving(Kind::Broadcast, InPlace, buffer).with(|it| it.root = root)
    }

    /// Combines all ranks' inputs, element by element, in the output of `root`. The other ranks'
    /// outputs are not written, and may be empty.
    fn reduce[I: Input<T>, R: Operator<T>](
        [input: I] output [operator: R, root: Rank]
    ) -> Collective<T, I, O, R> {
        Collective::new(Kind::Reduce, input, output, Some(operator)).with(|it| it.root = root)
    }

    /// Combines all ranks' inputs, element by element, and gives every rank the same bits.
    fn all_reduce[I: Input<T>, R: Operator<T>](
        [input: I] output [operator: R]
    ) -> Collective<T, I, O, R> {
        Collective::new(Kind::AllReduce, input, output, Some(operator))
    }

    /// Combines all ranks' inputs, divides the result into equal blocks, and gives each rank its
    /// own. In place, that ends up at the start of the buffer.
    fn reduce_scatter[I: Input<T>, R: Operator<T>](
        [input: I] output [operator: R]
    ) -> Collective<T, I, O, R> {
        Collective::new(Kind::ReduceScatter, input, output, Some(operator))
    }

    /// A reduce-scatter whose `blocks` have any [counts](Blocks::counts), the same on all ranks.
    fn reduce_scatter_varying[I: Input<T>, R: Operator<T>](
        [input: I, blocks: &Blocks] output [operator: R]
    ) -> Collective<T, I, O, R> {
        reduce_scatter(input, output, operator)
            .with(|it| it.lists_mut().sent = Some(blocks.clone()))
    }

    /// Gives each rank the combined inputs of the ranks up to and including itself.
    fn scan[I: Input<T>, R: Operator<T>](
        [input: I] output [operator: R]
    ) -> Collective<T, I, O, R> {
        Collective::new(Kind::Scan, input, output, Some(operator))
    }

    /// Gives each rank the combined inputs of the ranks below it. Rank 0's output is not written.
    fn exclusive_scan[I: Input<T>, R: Operator<T>](
        [input: I] output [operator: R]
    ) -> Collective<T, I, O, R> {
        Collective::new(Kind::ExclusiveScan, input, output, Some(operator))
    }

    /// Puts all ranks' inputs one after another in the output of `root`. The other ranks' outputs
    /// are not used, and may be empty.
    fn gather[I: Input<T>]([input: I] output [root: Rank]) -> Collective<T, I, O> {
        moving(Kind::Gather, input, output).with(|it| it.root = root)
    }

    /// A gather of inputs of any lengths, into the `blocks` of the root's output.
    fn gather_varying[I: Input<T>](
        [input: I] output [blocks: &Blocks, root: Rank]
    ) -> Collective<T, I, O> {
        gather(input, output, root).with(|it| it.lists_mut().received = Some(blocks.clone()))
    }

    /// Divides the input of `root` into equal blocks, and gives each rank its own. The other ranks'
    /// inputs are not used, and may be empty.
    fn scatter[I: Input<T>]([input: I] output [root: Rank]) -> Collective<T, I, O> {
        moving(Kind::Scatter, input, output).with(|it| it.root = root)
    }

    /// A scatter of the `blocks` of the root's input, which may have any lengths.
    fn scatter_varying[I: Input<T>](
        [input: I, blocks: &Blocks] output [root: Rank]
    ) -> Collective<T, I, O> {
        scatter(input, output, root).with(|it| it.lists_mut().sent = Some(blocks.clone()))
    }

    /// Puts all ranks' inputs one after another in every rank's output.
    fn all_gather[I: Input<T>]([input: I] output []) -> Collective<T, I, O> {
        moving(Kind::AllGather, input, output)
    }

    /// An all-gather of inputs of any lengths, into the `blocks` of each output.
    fn all_gather_varying[I: Input<T>]([input: I] output [blocks: &Blocks]) -> Collective<T, I, O> {
        all_gather(input, output).with(|it| it.lists_mut().received = Some(blocks.clone()))
    }

    /// Divides each input into equal blocks. Block `j` of rank `i` becomes block `i` of the output
    /// of rank `j`. It is in place on all ranks or on none.
    fn all_to_all[I: Input<T>]([input: I] output []) -> Collective<T, I, O> {
        moving(Kind::AllToAll, input, output)
    }

    /// An all-to-all of blocks of any lengths. In place, `sent` is not used.
    fn all_to_all_varying[I: Input<T>](
        [input: I, sent: &Blocks] output [received: &Blocks]
    ) -> Collective<T, I, O> {
        all_to_all(input, output)
            .with(|it| it.lists_mut().sent = Some(sent.clone()))
            .with(|it| it.lists_mut().received = Some(received.clone()))
    }

    /// Sends one equal block of the input to each destination, and receives one of the output from
    /// each source. Every rank of the group takes part, even one with no neighbours.
    fn neighbour_exchange[I: Input<T>](
        [input: I] output [neighbours: &Neighbours]
    ) -> Collective<T, I, O> {
        moving(Kind::Neighbours, input, output)
            .with(|it| it.lists_mut().neighbours = Some(neighbours.clone()))
    }

    /// A neighbour exchange of blocks of any lengths. Those that are `sent` may overlap, so one
    /// block can go to several neighbours.
    fn neighbour_exchange_varying[I: Input<T>](
        [input: I, sent: &Blocks] output [received: &Blocks, neighbours: &Neighbours]
    ) -> Collective<T, I, O> {
        neighbour_exchange(input, output, neighbours)
            .with(|it| it.lists_mut().sent = Some(sent.clone()))
            .with(|it| it.lists_mut().received = Some(received.clone()))
    }
}
