//! A workload at one size, such as `lat-8`: its name, its unit and its arithmetic.
//!
//! `cargo xtask bench` compiles this file too, so that the two cannot disagree.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// The number of messages in flight in `rate` and `bw`.
pub(crate) const WINDOW: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// Half the round trip of a blocking ping-pong.
    Lat,
    /// The same, but the sender writes its buffer and the receiver reads every line.
    Touch,
    /// Windows of non-blocking messages, each with a buffer of its own, counted in messages.
    Rate,
    /// The same from one buffer into one buffer, counted in bytes.
    Bw,
    /// One message among many posted receives, which are matched in reverse order.
    Deep,
}

impl Kind {
    const ALL: [Kind; 5] = [Kind::Lat, Kind::Touch, Kind::Rate, Kind::Bw, Kind::Deep];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Kind::Lat => "lat",
            Kind::Touch => "touch",
            Kind::Rate => "rate",
            Kind::Bw => "bw",
            Kind::Deep => "deep",
        }
    }

    pub(crate) fn unit(self) -> &'static str {
        match self {
            Kind::Lat | Kind::Touch | Kind::Deep => "µs",
            Kind::Rate => "M/s",
            Kind::Bw => "GB/s",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Row {
    pub(crate) kind: Kind,
    /// The bytes in a message; for `deep`, the number of posted receives.
    pub(crate) size: usize,
}

impl Row {
    /// The figure, in the kind's unit, for `iterations` that took `time`.
    pub(crate) fn figure(self, iterations: u64, time: Duration) -> f64 {
        let micros = time.as_secs_f64() * 1e6 / iterations as f64;
        match self.kind {
            Kind::Lat | Kind::Touch => micros / 2.0,
            Kind::Rate => WINDOW as f64 / micros,
            Kind::Bw => WINDOW as f64 * self.size as f64 / micros / 1e3,
            Kind::Deep => micros / self.size as f64,
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = if self.kind == Kind::Deep { self.size.to_string() } else { short(self.size) };
        f.pad(&format!("{}-{size}", self.kind.name()))
    }
}

impl FromStr for Row {
    type Err = String;

    fn from_str(name: &str) -> Result<Row, String> {
        let lower = name.trim().to_ascii_lowercase();
        let (kind, size) = lower.split_once('-').unwrap_or((&lower, ""));
        let Some(kind) = Kind::ALL.into_iter().find(|known| known.name() == kind) else {
            let kinds = Kind::ALL.map(Kind::name).join(", ");
            return Err(format!("`{name}` is no workload; the kinds are {kinds}, as in lat-8"));
        };
        let (digits, scale) = match (size.strip_suffix('k'), size.strip_suffix('m')) {
            (Some(digits), _) => (digits, 1 << 10),
            (_, Some(digits)) => (digits, 1 << 20),
            _ => (size, 1),
        };
        let (least, most) = match kind {
            Kind::Lat | Kind::Touch => (0, 1 << 30),
            Kind::Rate => (0, 16 << 20),
            Kind::Bw => (1, 1 << 30),
            Kind::Deep => (1, 1 << 20),
        };
        match digits.parse::<usize>().map(|count| count.saturating_mul(scale)) {
            Ok(size) if (least..=most).contains(&size) => Ok(Row { kind, size }),
            _ => Err(format!("`{name}` needs a size from {least} to {}, as in bw-4M", short(most))),
        }
    }
}

/// A size as it appears in a row's name: `8`, `64K`, `4M`.
pub(crate) fn short(size: usize) -> String {
    match size.trailing_zeros() {
        _ if size == 0 => "0".into(),
        20.. => format!("{}M", size >> 20),
        10.. => format!("{}K", size >> 10),
        _ => size.to_string(),
    }
}

/// A figure to three significant digits, or to the unit if it has more.
pub(crate) fn rounded(figure: f64) -> String {
    let decimals = (2.0 - figure.log10().floor()).clamp(0.0, 4.0) as usize;
    format!("{figure:.decimals$}")
}

/// The middle of `values`, which it sorts.
pub(crate) fn median(values: &mut [f64]) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    let upper = values.get(values.len() / 2)?;
    Some((values[(values.len() - 1) / 2] + upper) / 2.0)
}

/// Finds how many iterations make `sample` last about `target`, and warms it up on the way.
pub(crate) fn calibrate<E>(
    target: Duration,
    mut sample: impl FnMut(u64) -> Result<Duration, E>,
) -> Result<u64, E> {
    let mut iterations = 1;
    loop {
        // The better of two, because a first run pays for connections and page faults.
        let time = sample(iterations)?.min(sample(iterations)?);
        if time >= target / 8 {
            return Ok((iterations as f64 * target.div_duration_f64(time)).ceil() as u64);
        }
        iterations *= 8;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(name: &str) -> Row {
        name.parse().unwrap()
    }

    #[test]
    fn names_read_back_as_they_print() {
        for name in ["lat-0", "lat-1500", "touch-64K", "rate-8", "bw-4M", "deep-4096"] {
            assert_eq!(row(name).to_string(), name);
        }
        assert_eq!(row(" BW-4096k"), Row { kind: Kind::Bw, size: 4 << 20 });
        for name in ["", "lat", "ping-8", "lat--1", "bw-0", "deep-0", "bw-99999999999999999M"] {
            assert!(name.parse::<Row>().is_err(), "{name}");
        }
    }

    #[test]
    fn figures_are_in_their_units() {
        let figure = |name| rounded(row(name).figure(1000, Duration::from_millis(4)));
        assert_eq!(figure("lat-8"), "2.00");
        assert_eq!(figure("rate-8"), "16.0");
        assert_eq!(figure("bw-1000"), "16.0");
        assert_eq!(figure("deep-40"), "0.100");
    }

    #[test]
    fn calibration_ignores_a_slow_first_run() {
        let mut start_up = Duration::from_secs(1);
        let sample = |n| Ok::<_, ()>(std::mem::take(&mut start_up) + Duration::from_micros(n));
        let iterations = calibrate(Duration::from_millis(4), sample).unwrap();
        assert!((4000..=4001).contains(&iterations));
    }
}
