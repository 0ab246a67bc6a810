//! Memory that another process opens: plain allocations by IPC handle, and pages by file descriptor.
//!
//! Both name a stretch of the owner's memory file, which the other process maps too. Each process has a machine of
//! its own, so opened memory counts against the device there as well.

use std::collections::BTreeMap;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use crate::contexts::{current, current_or_first};
use crate::give;
use crate::machine::{Span, Status, Store, code};
use crate::process::with;

pub const BY_DESCRIPTOR: u32 = 1;
pub const BY_FABRIC: u32 = 8;

/// The kinds of export that each page was created for.
pub static HANDLE_TYPES: Mutex<BTreeMap<u64, u32>> = Mutex::new(BTreeMap::new());

#[repr(C)]
#[derive(Default)]
pub struct IpcHandle {
    process: u64,
    file: u64,
    start: u64,
    bytes: u64,
    unused: [u64; 4],
}

impl IpcHandle {
    fn to(physical: Span) -> Self {
        let (process, file) =
            (std::process::id().into(), with(|machine| machine.store.file.unwrap_or(-1)) as u64);
        Self { process, file, start: physical.start, bytes: physical.bytes, unused: [0; 4] }
    }

    fn open_file(&self) -> Status<File> {
        let path = format!("/proc/{}/fd/{}", self.process, self.file);
        File::options().read(true).write(true).open(path).map_err(|_| code::INVALID_HANDLE)
    }

    unsafe fn as_bytes(&mut self) -> &mut [u8] {
        std::slice::from_raw_parts_mut((&raw mut *self).cast(), size_of::<Self>())
    }
}

export! {
    fn cuIpcGetMemHandle(handle: *mut IpcHandle, address: u64) {
        let spans = with(|machine| {
            let (start, ..) = machine.mapping_at(address).ok_or(code::INVALID_VALUE)?;
            let (bytes, device) = machine.plain_allocation(start).ok_or(code::INVALID_VALUE)?;
            machine.translate(device, start, bytes)
        })?;
        handle.write_unaligned(IpcHandle::to(spans[0]));
        Ok(())
    }
    fn cuIpcOpenMemHandle_v2(address: *mut u64, handle: IpcHandle, _flags: u32) {
        let (device, file) = (current()?, handle.open_file()?);
        with(|machine| {
            let opened = machine.allocate(device, handle.bytes)?;
            let physical = machine.translate(device, opened, handle.bytes)?[0];
            machine.store.borrow(physical.start, file, handle.start);
            machine.store.attach(opened, physical);
            give(address, opened)
        })
    }

    fn cuMemExportToShareableHandle(descriptor: *mut i32, page: u64, kind: u32, _flags: u64) {
        let is_exportable = HANDLE_TYPES.lock().unwrap().get(&page).is_some_and(|kinds| kinds & kind != 0);
        let bytes = with(|machine| machine.page_bytes(page)).filter(|_| is_exportable).ok_or(code::INVALID_VALUE)?;
        if kind == BY_FABRIC {
            descriptor.cast::<IpcHandle>().write_unaligned(IpcHandle::to(Span { start: page, bytes }));
            return Ok(());
        }
        let note = Some(libc::memfd_create(c"page".as_ptr(), libc::MFD_CLOEXEC)).filter(|&note| note >= 0);
        let note = File::from_raw_fd(note.ok_or(code::UNKNOWN)?);
        note.write_all_at(IpcHandle::to(Span { start: page, bytes }).as_bytes(), 0).map_err(|_| code::UNKNOWN)?;
        give(descriptor, note.into_raw_fd())
    }
    fn cuMemImportFromShareableHandle(page: *mut u64, descriptor: usize, kind: u32) {
        let mut handle = IpcHandle::default();
        if kind == BY_FABRIC {
            handle = (descriptor as *const IpcHandle).read_unaligned();
        } else {
            let note = ManuallyDrop::new(File::from_raw_fd(descriptor as i32));
            note.read_exact_at(handle.as_bytes(), 0).map_err(|_| code::INVALID_VALUE)?;
        }
        let file = handle.open_file()?;
        with(|machine| {
            *page = machine.create_page(current_or_first(), handle.bytes)?;
            machine.store.borrow(*page, file, handle.start);
            Ok(())
        })
    }
}
