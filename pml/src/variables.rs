//! Performance variables, in the manner of MPI_T.

use btl::{Class, Reading};
use serde::{Serialize, Serializer};

use crate::Rank;

/// Every performance variable of a worker at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// The worker's rank.
    #[serde(serialize_with = "rank_number")]
    pub rank: Rank,
    /// What each slot of a variable's values stands for. The first is the worker itself, `pml`.
    /// The list never changes while the worker is open.
    pub devices: Vec<String>,
    /// The variables, always in the same order. The first is `devices`, whose values are positions
    /// in that list.
    pub variables: Vec<Variable>,
}

/// One performance variable.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Variable {
    /// Its family and its counter, such as `pml_eager_sends`.
    pub name: String,
    /// What it counts.
    pub description: &'static str,
    /// How it moves.
    #[serde(serialize_with = "class_name")]
    pub class: Class,
    /// One for each of [`Snapshot::devices`]; zero where it does not apply.
    pub values: Vec<u64>,
}

fn rank_number<S: Serializer>(rank: &Rank, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_u32(rank.0)
}

fn class_name<S: Serializer>(class: &Class, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(class.name())
}

impl Snapshot {
    /// From each part's family, device and counters. Parts that name one device share its slot.
    pub(crate) fn new(
        rank: Rank,
        parts: impl Iterator<Item = (&'static str, String, Vec<Reading>)>,
    ) -> Self {
        let (mut devices, mut readings) = (Vec::new(), Vec::new());
        for (family, device, counters) in parts {
            let taken = |reading: &Reading| {
                let same = |(slot, _, other): &(usize, _, Reading)| {
                    slot + 1 == devices.len() && other.name == reading.name
                };
                readings.iter().any(same)
            };
            if devices.last() != Some(&device) || counters.iter().any(taken) {
                devices.push(device);
            }
            readings.extend(counters.into_iter().map(|it| (devices.len() - 1, family, it)));
        }

        let mut variables = vec![Variable {
            name: "devices".into(),
            description: "The device that each slot of every variable stands for.",
            class: Class::State,
            values: (0..devices.len() as u64).collect(),
        }];
        for (slot, family, Reading { name, description, class, value, .. }) in readings {
            let name = format!("{family}_{name}");
            let at = variables.iter().position(|known| known.name == name).unwrap_or_else(|| {
                variables.push(Variable {
                    name,
                    description,
                    class,
                    values: vec![0; devices.len()],
                });
                variables.len() - 1
            });
            variables[at].values[slot] = value;
        }
        Self { rank, devices, variables }
    }

    /// The variable called `name`.
    pub fn get(&self, name: &str) -> Option<&Variable> {
        self.variables.iter().find(|variable| variable.name == name)
    }

    /// The sum of a variable over all devices, if there is one called `name`.
    pub fn total(&self, name: &str) -> Option<u64> {
        self.get(name).map(|variable| variable.values.iter().sum())
    }

    /// What has been counted since `earlier`. High-water marks and states stay as they are now.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let mut difference = self.clone();
        for variable in difference.variables.iter_mut().filter(|it| it.class == Class::Counter) {
            let before = earlier.get(&variable.name).map_or(&[][..], |it| &it.values);
            for (value, before) in variable.values.iter_mut().zip(before) {
                *value = value.saturating_sub(*before);
            }
        }
        difference
    }

    /// The snapshot as one line of JSON, with the fields of this type.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("strings and numbers always serialise")
    }
}
