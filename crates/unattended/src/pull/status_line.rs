//! Reporting the state of pull mode in the systemd unit's status, and in the journal whenever it changes.

#[derive(Default)]
pub(super) struct StatusLine(Option<String>);

impl StatusLine {
    pub fn say(&mut self, state: &str) {
        if self.0.as_deref() != Some(state) {
            tracing::info!("{state}");
            let _ = sd_notify::notify(&[sd_notify::NotifyState::Status(&state.replace('\n', "; "))]);
            self.0 = Some(state.into());
        }
    }
}
