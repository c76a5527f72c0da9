//! What the live view shows and what the user has selected. It does no I/O.

use std::ops::ControlFlow;
use std::time::Instant;

use kubestead_commands::status::{NodeStatus, Status};
use kubestead_protocol::ComponentState;
use kubestead_spec::Name;
use kubestead_spec::node::Component;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::panes::Pane;

/// How many lines one key scrolls.
const PAGE: usize = 5;

/// A node, and one of its components or else its whole journal.
pub type Selection = (Name, Option<Component>);

pub struct Screen {
    pub status: Status,
    pub updated: Instant,
    /// Why the last attempt has brought no new status.
    pub failure: Option<String>,
    /// The index of the selected node.
    pub node: usize,
    /// The component that the user has chosen. Not every node has it.
    component: Option<Component>,
    pub pane: Pane,
    /// How many lines the pane is scrolled from where it begins, which for the log is its end.
    pub scroll: usize,
    log: Option<(Selection, String)>,
}

impl Screen {
    /// Selects the node of the first problem, and the first of its components that does not run.
    pub fn new(status: Status) -> Self {
        let culprit = status.problems.first().and_then(|problem| problem.node.as_ref());
        let node = status.nodes.iter().position(|node| Some(&node.name) == culprit).unwrap_or(0);
        let mut units = status.nodes.get(node).into_iter().flat_map(|node| &node.components);
        let component = units.find(|unit| unit.status.state != ComponentState::Running).map(|unit| unit.status.name);
        Self { status, updated: Instant::now(), failure: None, node, component, pane: Pane::Log, scroll: 0, log: None }
    }

    pub fn selected_node(&self) -> Option<&NodeStatus> {
        self.status.nodes.get(self.node)
    }

    /// Returns the place of the selected component in the node's list.
    pub fn component_index(&self) -> Option<usize> {
        let units = &self.selected_node()?.components;
        let chosen = units.iter().position(|unit| Some(unit.status.name) == self.component);
        chosen.or((!units.is_empty()).then_some(0))
    }

    pub fn selection(&self) -> Option<Selection> {
        let node = self.selected_node()?;
        Some((node.name.clone(), self.component_index().map(|index| node.components[index].status.name)))
    }

    /// Shows a newer status. The same node stays selected, although others may have come or gone.
    pub fn set_status(&mut self, status: Status) {
        let selected = self.selected_node().map(|node| &node.name);
        let same = status.nodes.iter().position(|node| Some(&node.name) == selected);
        self.node = same.unwrap_or(self.node.min(status.nodes.len().saturating_sub(1)));
        self.status = status;
        self.updated = Instant::now();
        self.failure = None;
    }

    /// Takes newer lines of a log, unless the user has scrolled back in that log to read it.
    pub fn set_log(&mut self, of: Selection, text: String) {
        let is_being_read = self.pane == Pane::Log && self.scroll > 0 && self.log().is_some();
        if !is_being_read {
            self.log = Some((of, text));
        }
    }

    /// Returns the log of what is selected, once it has been read.
    pub fn log(&self) -> Option<&str> {
        let (of, text) = self.log.as_ref()?;
        (self.selection().as_ref() == Some(of)).then_some(text.as_str())
    }

    fn move_component(&mut self, by: isize) {
        let Some((node, index)) = self.selected_node().zip(self.component_index()) else { return };
        let next = (index as isize + by).rem_euclid(node.components.len() as isize);
        self.component = Some(node.components[next as usize].status.name);
    }

    /// Follows a key, and breaks if it asks to quit.
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let before = (self.selection(), self.pane);
        let last_node = self.status.nodes.len().saturating_sub(1);
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return ControlFlow::Break(()),
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Up | KeyCode::Char('k') => self.node = self.node.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.node = (self.node + 1).min(last_node),
            KeyCode::Left | KeyCode::Char('h') => self.move_component(-1),
            KeyCode::Right | KeyCode::Char('l') => self.move_component(1),
            KeyCode::Tab => self.pane = self.pane.after(1),
            KeyCode::BackTab => self.pane = self.pane.after(Pane::ALL.len() - 1),
            KeyCode::PageUp | KeyCode::PageDown => {
                let goes_further = (key.code == KeyCode::PageUp) == (self.pane == Pane::Log);
                self.scroll = if goes_further { self.scroll + PAGE } else { self.scroll.saturating_sub(PAGE) };
            }
            _ => {}
        }
        if (self.selection(), self.pane) != before {
            self.scroll = 0;
        }
        ControlFlow::Continue(())
    }
}
