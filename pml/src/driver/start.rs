//! Starting a send or a receive: the fast path, and the way from it to the general one.
//!
//! The path is the same with or without a lock, and for a request or a token. The fast path
//! is inlined into the caller and makes no call. What it cannot do goes out of line as plain words,
//! since a structure would be passed in memory, and so be kept there on the fast path too.

use std::num::NonZeroUsize;

use super::Driver;
use crate::buffer::Buf;
use crate::engine::Engine;
use crate::envelope::Mode;
use crate::requests::{Role, Ticket};
use crate::{Dest, Pattern};

/// The word of the [`Token`](crate::Token) that will stand for the operation, if one will.
type Cookie = Option<NonZeroUsize>;

/// # Safety
///
/// As for [`Engine::send`].
#[inline(always)]
pub(crate) unsafe fn start_send(
    driver: &impl Driver,
    dest: Dest,
    buf: Buf,
    cookie: Cookie,
) -> Ticket {
    // SAFETY: as the caller promises.
    unsafe {
        let Some((address, is_host)) = buf.bytes() else { return send(driver, dest, buf, cookie) };
        let sent = driver.try_quickly(
            #[inline(always)]
            |engine| engine.try_send(dest, address, buf.len, is_host).then_some(()),
        );
        match sent {
            Some(()) => Ticket::sent(dest.envelope, buf.len),
            None => send_bytes(driver, dest.to_words(), (address, buf.len), cookie, is_host),
        }
    }
}

/// # Safety
///
/// As for [`Engine::send`].
#[cold]
#[inline(never)]
unsafe fn send_bytes(
    driver: &impl Driver,
    dest: (u64, u64),
    (address, len): (*mut u8, usize),
    cookie: Cookie,
    is_host: bool,
) -> Ticket {
    // SAFETY: as the caller promises.
    unsafe { send(driver, Dest::from_words(dest), Buf::of_bytes(address, len, is_host), cookie) }
}

/// # Safety
///
/// As for [`Engine::send`].
#[inline(always)]
unsafe fn send(driver: &impl Driver, dest: Dest, buf: Buf, cookie: Cookie) -> Ticket {
    // SAFETY: as the caller promises.
    let ticket = start(
        driver,
        cookie,
        #[inline(always)]
        |engine| unsafe { engine.send(dest, buf) },
    );
    // A buffered send goes on behind a ticket that says it is over.
    if dest.mode == Mode::Buffered {
        driver.keep_moving();
    }
    ticket
}

/// # Safety
///
/// As for [`Engine::receive`].
#[inline(always)]
pub(crate) unsafe fn start_receive(
    driver: &impl Driver,
    (from, buf, role): (Pattern, Buf, Role),
    cookie: Cookie,
) -> Ticket {
    // SAFETY: as the caller promises.
    unsafe {
        let Some((address, is_host)) = buf.bytes() else {
            return start(driver, cookie, |engine| engine.receive(from, buf, role));
        };
        let posted = driver.try_quickly(
            #[inline(always)]
            |engine| {
                let id = engine.try_post(from, (address, buf.len, is_host), role)?;
                Some(with_cookie(engine, Ticket::in_flight(id), cookie))
            },
        );
        match posted {
            Some(ticket) => ticket,
            None => {
                receive_bytes(driver, from.to_words(), (address, buf.len), cookie, (is_host, role))
            }
        }
    }
}

/// # Safety
///
/// As for [`Engine::receive`].
#[cold]
#[inline(never)]
unsafe fn receive_bytes(
    driver: &impl Driver,
    from: (u64, u64),
    (address, len): (*mut u8, usize),
    cookie: Cookie,
    (is_host, role): (bool, Role),
) -> Ticket {
    let (from, buf) = (Pattern::from_words(from), Buf::of_bytes(address, len, is_host));
    // SAFETY: as the caller promises.
    start(
        driver,
        cookie,
        #[inline(always)]
        |engine| unsafe { engine.receive(from, buf, role) },
    )
}

#[inline(always)]
fn start(
    driver: &impl Driver,
    cookie: Cookie,
    start: impl FnOnce(&mut Engine) -> Ticket,
) -> Ticket {
    let ticket = driver.with(
        #[inline(always)]
        |engine| {
            let ticket = start(engine);
            with_cookie(engine, ticket, cookie)
        },
    );
    ticket.unwrap_or(Ticket::REENTERED)
}

#[inline(always)]
fn with_cookie(engine: &mut Engine, ticket: Ticket, cookie: Cookie) -> Ticket {
    if let (Some(id), Some(_)) = (ticket.id(), cookie) {
        engine.requests()[id].set_cookie(cookie);
    }
    ticket
}
