//! What the process-wide allocators are made from: the settings, and observers.

use std::sync::Arc;

use crate::allocators::config::{Config, Settings};
use crate::allocators::error::Result;
use crate::allocators::interface::Observer;
use crate::front_ends::record_path;

/// Makes the observer of the device with this ordinal.
pub type ObserverMaker = Box<dyn Fn(usize) -> Arc<dyn Observer> + Send>;

/// The options that PyTorch returns to their defaults whenever it is given new settings.
const FORGOTTEN_ON_CHANGE: [&str; 4] = [
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "garbage_collection_threshold",
    "roundup_power2_divisions",
];

/// What every process-wide allocator is made from.
pub struct Setup {
    /// `None` while the environment decides. It is read late, since scripts set variables after imports.
    chosen: Option<Config>,
    /// Whether the settings said `expandable_segments:True` before their first change.
    began_expandable: Option<bool>,
    /// Whether ordinary memory lies in plain segments unless the user says otherwise.
    pub prefers_plain_segments: bool,
    observer_makers: Vec<ObserverMaker>,
}

impl Setup {
    pub(super) const fn new() -> Self {
        Self {
            chosen: None,
            began_expandable: None,
            prefers_plain_segments: false,
            observer_makers: Vec::new(),
        }
    }

    /// The user's settings, with what `cudapool run` asks for.
    pub(super) fn config(&self) -> Result<Config> {
        let mut config = self.users_config()?;
        config.record |= record_path::is_asked_for_by_run();
        if self.prefers_plain_segments {
            config.expandable_segments.get_or_insert(false);
        }
        Ok(config)
    }

    /// [`Self::config`], after which the environment is not read again.
    pub(super) fn fix(&mut self) -> Result<Config> {
        self.chosen = Some(self.users_config()?);
        self.config()
    }

    /// Settings from code, in place of the environment's.
    pub(super) fn choose(&mut self, config: Config) {
        self.chosen = Some(config);
    }

    /// Takes a settings string as PyTorch does while running. A bad one changes nothing.
    ///
    /// Frameworks are told that expandable segments are on, and turn them off and on again around memory that they
    /// export. That `True` only restores the default, so that their graphs keep IPC handles.
    pub fn apply(&mut self, text: &str) -> Result<()> {
        let before = self.users_config()?;
        let (old, new) = (Settings::from(&before), text.parse::<Settings>()?);
        let kept = old.entries().iter().filter(|setting| !FORGOTTEN_ON_CHANGE.contains(&setting.option.key));
        let pairs: Vec<_> = kept
            .chain(new.entries())
            .map(|setting| format!("{}:{}", setting.option.key, setting.value))
            .collect();
        let mut after = Config { no_caching: before.no_caching, ..pairs.join(",").parse()? };
        let was_asked_for = *self.began_expandable.get_or_insert(before.expandable_segments == Some(true));
        if after.expandable_segments == Some(true) && !was_asked_for && !self.prefers_plain_segments {
            after.expandable_segments = None;
        }
        self.chosen = Some(after);
        Ok(())
    }

    pub(super) fn add_observer_maker(&mut self, make: ObserverMaker) {
        self.observer_makers.push(make);
    }

    pub(super) fn observers_for(&self, device: usize) -> impl Iterator<Item = Arc<dyn Observer>> {
        self.observer_makers.iter().map(move |make| make(device))
    }

    pub(super) fn users_config(&self) -> Result<Config> {
        self.chosen.clone().map_or_else(Config::from_env, Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(text: &str) -> Setup {
        Setup { chosen: Some(text.parse().unwrap()), ..Setup::new() }
    }

    #[test]
    fn new_settings_keep_what_pytorch_keeps_and_bad_ones_change_nothing() {
        let mut setup = setup("expandable_segments:True,max_split_size_mb:64,move_pages:False");
        setup.apply("garbage_collection_threshold:0.5").unwrap();
        assert!(setup.apply("expandable_segments:False,max_split_size_mb:2").is_err());
        let expected = "expandable_segments:True,garbage_collection_threshold:0.5,move_pages:False";
        assert_eq!(setup.config().unwrap().to_string(), expected);
    }

    #[test]
    fn expandable_segments_that_go_off_and_on_again_are_as_they_began() {
        for at_start in ["", "expandable_segments:True"] {
            let mut setup = setup(at_start);
            setup.apply("expandable_segments:False").and(setup.apply("expandable_segments:True")).unwrap();
            assert_eq!(setup.config().unwrap().to_string(), at_start);
        }
    }
}
