//! One scenario, and the earlier ones that it needs.

use std::collections::BTreeSet;
use std::fmt;

/// The attributes that a scenario has in [`scenarios!`](crate::scenarios!).
#[derive(Clone, Copy, Default)]
pub struct Marks {
    is_long: bool,
    is_set_up: bool,
    needs: &'static [&'static str],
}

impl Marks {
    pub fn long(self) -> Self {
        Self { is_long: true, ..self }
    }

    pub fn set_up(self) -> Self {
        Self { is_set_up: true, ..self }
    }

    pub fn needs(self, needs: &'static [&'static str]) -> Self {
        Self { needs, ..self }
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut words = Vec::new();
        if self.is_long {
            words.push("long".to_owned());
        }
        if self.is_set_up {
            words.push("set-up".to_owned());
        }
        if !self.needs.is_empty() {
            words.push(format!("needs {}", self.needs.join(", ")));
        }
        formatter.write_str(&words.join("; "))
    }
}

pub(super) struct Scenario<S> {
    /// The function's path as the suite has written it, such as `drift::a_full_disk_tears_nothing`.
    pub name: &'static str,
    pub marks: Marks,
    pub body: fn(&mut S),
    /// The positions in the suite of all scenarios that must run before this one, directly needed or not.
    pub prerequisites: BTreeSet<usize>,
}

impl<S> Scenario<S> {
    /// Makes the scenario that follows the `earlier` ones. It panics if the marks cannot be obeyed.
    pub fn after(earlier: &[Self], name: &'static str, marks: Marks, body: fn(&mut S)) -> Self {
        let position_of = |function: &str| earlier.iter().position(|scenario| function_name(scenario.name) == function);
        assert!(position_of(function_name(name)).is_none(), "two scenarios of one suite are named {name}");

        let mut direct: Vec<usize> = (0..earlier.len()).filter(|index| earlier[*index].marks.is_set_up).collect();
        for need in marks.needs {
            direct
                .push(position_of(need).unwrap_or_else(|| panic!("{name} needs {need}, which is no earlier scenario")));
        }
        let mut prerequisites = BTreeSet::new();
        for index in direct {
            let needed = &earlier[index];
            assert!(marks.is_long || !needed.is_long(), "{name} is not long, but needs the long {}", needed.name);
            prerequisites.insert(index);
            prerequisites.extend(&needed.prerequisites);
        }
        Self { name, marks, body, prerequisites }
    }

    pub fn is_long(&self) -> bool {
        self.marks.is_long
    }
}

fn function_name(path: &str) -> &str {
    path.rsplit_once("::").map_or(path, |(_, function)| function)
}
