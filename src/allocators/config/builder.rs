//! Settings from code. The table of options adds one method per option.

/// Builds a [`Config`](crate::Config). Each method is named after its option; [`build`](Self::build) checks the values.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ConfigBuilder {
    /// Values go through their text, so that code and strings are held to the same rules.
    pub(super) values: Vec<(&'static str, String)>,
}

impl ConfigBuilder {
    pub(super) fn with(mut self, key: &'static str, value: impl Argument) -> Self {
        self.values.push((key, value.text()));
        self
    }
}

/// What a builder method takes.
pub(super) trait Argument {
    fn text(self) -> String;
}

macro_rules! displayed_arguments {
    ($($type:ty),*) => {$(
        impl Argument for $type {
            fn text(self) -> String {
                self.to_string()
            }
        }
    )*};
}
displayed_arguments!(bool, u32, u64, f64, &str);

impl Argument for Option<f64> {
    fn text(self) -> String {
        self.map_or("off".to_owned(), Argument::text)
    }
}
