//! The handle of a block.

use std::sync::atomic::{AtomicU64, Ordering};

use crate::allocators::error::{Error, Result};

/// The right to use, and to free, one block of device memory. Dropping it leaks the block, which an
/// [`OwnedAllocation`](crate::OwnedAllocation) would free.
///
/// Only the allocator that it came from takes it back. Another could have a live block at the same address,
/// so it answers [`Error::UnknownAddress`] without looking.
#[derive(Debug, Eq)]
#[must_use = "dropping an allocation leaks its memory"]
pub struct Allocation {
    address: u64,
    /// 0 if it was rebuilt from its address.
    issuer: u64,
}

impl Allocation {
    /// The device address: a multiple of 256, and 0 for an empty allocation.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    /// Rebuilds an allocation from its address. Any allocator takes the result.
    ///
    /// # Safety
    /// If the address is live in the allocator that it is freed into, nothing else may own it: freeing the
    /// result takes the memory from its user.
    #[inline]
    pub unsafe fn from_address(address: u64) -> Self {
        Self::at(address)
    }

    /// [`Self::from_address`], for a front end that keeps or is handed bare addresses.
    #[inline]
    pub(crate) fn at(address: u64) -> Self {
        Self { address, issuer: 0 }
    }
}

impl PartialEq for Allocation {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

/// One allocator's mark on its allocations. No two in a process are the same.
#[derive(Debug)]
pub struct Issuer(u64);

impl Default for Issuer {
    fn default() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

impl Issuer {
    #[inline]
    pub fn issue(&self, address: u64) -> Allocation {
        Allocation { address, issuer: if address == 0 { 0 } else { self.0 } }
    }

    /// The address of an allocation, unless another allocator issued it.
    #[inline]
    pub fn redeem(&self, Allocation { address, issuer }: Allocation) -> Result<u64> {
        if issuer == 0 || issuer == self.0 { Ok(address) } else { Err(Error::UnknownAddress(address)) }
    }
}
