//! Tests the live view on a terminal in memory.

use kubestead_commands::status::Status;
use kubestead_spec::node::Component;
use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::draw::draw;
use super::screen::Screen;
use crate::output::status::tests::{healthy, node, troubled};

fn look(screen: &mut Screen, width: u16, height: u16) -> String {
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| draw(frame, screen)).unwrap();
    let rows = terminal.backend().buffer().content().chunks(usize::from(width));
    rows.map(|row| row.iter().map(|cell| cell.symbol()).collect::<String>() + "\n").collect()
}

#[track_caller]
fn assert_shows(text: &str, expected: &[&str]) {
    for words in expected {
        assert!(text.contains(words), "{words:?} is not in\n{text}");
    }
}

fn press(screen: &mut Screen, code: KeyCode) {
    assert!(screen.press(code.into()).is_continue());
}

fn with_log(mut screen: Screen) -> Screen {
    let log = (1..=100).map(|number| format!("entry {number}.\n")).collect();
    screen.set_log(screen.selection().unwrap(), log);
    screen
}

#[test]
fn eighty_columns_show_the_whole_cause_and_the_failing_components_log() {
    let mut screen = with_log(Screen::new(troubled()));
    let text = look(&mut screen, 80, 24);
    assert!(text.starts_with("The cluster is not healthy: it has 1 problem."), "{text}");
    assert_shows(&text, &["1. on demo-cp-3, the disk of /var/lib/etcd is full", "can be written there"]);
    assert_shows(&text, &["has done 4 of 31 steps", "now: drain-node demo-w-1: 2 pods are left", "leader demo-cp-2"]);
    assert_shows(&text, &["0 of 1 add-on ready; 1 repair", "Nodes: 3 of 4 healthy", "healthy, cordoned"]);
    assert_shows(&text, &["etcd (restarting)", "coredns", "etcd on demo-cp-3", "entry 100.", "q quit"]);

    let panes = ["help: free some space", "next: uncordon-node", "is unbound", "started kubelet", "Pod traffic: not"];
    for words in panes.into_iter().chain(["entry 100."]) {
        press(&mut screen, KeyCode::Tab);
        assert_shows(&look(&mut screen, 80, 24), &[words]);
    }
}

#[test]
fn two_hundred_columns_show_everything_at_once() {
    let text = look(&mut with_log(Screen::new(troubled())), 200, 50);
    assert_shows(&text, &["10.0.0.4", "1.33.4, API 1.34.3", "Components of demo-cp-3", "restarting", "coredns"]);
    assert_shows(&text, &["help: free some space", "next: uncordon-node demo-w-1", "leader demo-cp-2", "is unbound"]);
    assert_shows(&text, &["started kubelet (2 times)", "Backup: 10 minutes old", "entry 100."]);
}

#[test]
fn the_selected_node_stays_in_view_and_stays_selected() {
    let many = |first: u8| (first..=60).map(|number| node(&format!("demo-w-{number}"), number)).collect();
    let mut screen = Screen::new(Status { nodes: many(1), ..healthy() });
    (0..41).for_each(|_| press(&mut screen, KeyCode::Down));
    press(&mut screen, KeyCode::Left);
    screen.set_status(Status { nodes: many(10), ..healthy() });
    assert_eq!(screen.selection(), Some(("demo-w-42".parse().unwrap(), Some(Component::CoreDns))));
    for (width, height) in [(80, 24), (200, 50)] {
        let text = look(&mut screen, width, height);
        assert!(text.lines().any(|row| row.starts_with("demo-w-42 ")), "{text}");
    }
}

#[test]
fn a_log_holds_still_while_it_is_read_and_never_shows_under_another_name() {
    let mut screen = with_log(Screen::new(healthy()));
    press(&mut screen, KeyCode::PageUp);
    screen.set_log(screen.selection().unwrap(), "newer".into());
    let text = look(&mut screen, 80, 24);
    assert!(text.contains("entry 95.") && !text.contains("entry 96."), "{text}");

    press(&mut screen, KeyCode::Right);
    assert_shows(&look(&mut screen, 80, 24), &["api-balancer on demo-cp-1", "Reading the journal..."]);
}

#[test]
fn a_status_that_cannot_be_renewed_says_so() {
    let mut screen = Screen::new(healthy());
    screen.failure = Some("offline".into());
    assert_shows(&look(&mut screen, 80, 24), &["no newer status can be had: offline"]);
    screen.set_status(healthy());
    assert!(!look(&mut screen, 80, 24).contains("offline"));
}

#[test]
fn neither_a_tiny_screen_nor_an_empty_cluster_breaks_it() {
    for mut screen in [Screen::new(troubled()), Screen::new(Default::default())] {
        [KeyCode::Down, KeyCode::Right, KeyCode::PageUp].into_iter().for_each(|code| press(&mut screen, code));
        for (width, height) in [(1, 1), (20, 5), (160, 36), (300, 3)] {
            assert_eq!(look(&mut screen, width, height).lines().count(), usize::from(height));
        }
        assert!(screen.press(KeyEvent::new(KeyCode::Char('c'), KeyModifiers::CONTROL)).is_break());
    }
}
