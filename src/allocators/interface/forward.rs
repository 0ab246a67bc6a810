//! For allocators that wrap another.

/// Implements methods of `Allocator` by calling the same on `self.inner`. Put
/// `#[deny(clippy::missing_trait_methods)]` on the `impl`, so that no method is left to its default.
macro_rules! forward_to_inner {
    ($(fn $method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $method(&self, $($argument: $type),*) $(-> $result)? {
            self.inner.$method($($argument),*)
        }
    )*};
}
pub(crate) use forward_to_inner;
