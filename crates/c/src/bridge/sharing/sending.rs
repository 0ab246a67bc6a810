//! The sender's side: the pages on offer, and the thread that hands them out.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;
use std::time::Duration;

use cudapool::front_ends::{RECEIVERS_VARIABLE, global, regions};
use cudapool::{Error, MappedPage, Result};
use once_cell::sync::{Lazy, OnceCell};
use parking_lot::Mutex;
use sendfd::SendWithFd;

use super::link::{Ticket, gpu, socket_address, unguessable};
use crate::bridge::notes::BlockNotes;

/// A receiver that stalls for longer is dropped, since others wait behind it.
const PATIENCE: Duration = Duration::from_secs(10);

/// The span of each shared block's pages.
static SHARED_BLOCKS: BlockNotes<Span> = BlockNotes::new();
/// Held while a page is exported, so that its block cannot be freed meanwhile.
static EXPORTS: Mutex<Exports> =
    Mutex::new(Exports { by_span: BTreeMap::new(), spans_by_key: BTreeMap::new(), open_descriptors: 0 });

/// The addresses of the first and the last page. Pages under a live block stay, so this names them.
type Span = (u64, u64);

struct Exports {
    by_span: BTreeMap<Span, Export>,
    spans_by_key: BTreeMap<u128, Span>,
    open_descriptors: usize,
}

/// Blocks in the same pages share one, so that a receiver of many small tensors maps each page once.
struct Export {
    key: u128,
    device: usize,
    pages: Vec<MappedPage>,
    descriptors: Vec<OwnedFd>,
    blocks: usize,
    /// Keeps the pages' region, if they have one, awake.
    of_region: Option<cudapool::tools::Export>,
}

pub(super) struct Offer {
    pub ticket: Ticket,
    pub first_page: MappedPage,
    pub descriptors: Vec<RawFd>,
}

/// `None` for a block in a plain segment.
pub(super) fn offer(address: u64) -> Result<Option<Offer>> {
    let (device, allocator) = global::owner(address)?;
    let bytes = allocator.block_bytes(address).ok_or(Error::UnknownAddress(address))?;
    let of_region = regions::export(device, address..address + bytes)?;
    let pages = of_region
        .as_ref()
        .map_or_else(|| allocator.pages_of(address..address + bytes), |its| its.pages.clone());
    let (Some(&first_page), Some(last_page)) = (pages.first(), pages.last()) else { return Ok(None) };
    let span = (first_page.address, last_page.address);
    let sender = *start_serving().map_err(refusal)?;

    let mut exports = EXPORTS.lock();
    if !exports.by_span.contains_key(&span) {
        exports.add(span, device, pages)?;
    }
    let export = exports.by_span.get_mut(&span).expect("it was just added");
    export.of_region = of_region;
    if SHARED_BLOCKS.get(address).is_none() {
        SHARED_BLOCKS.insert(address, span);
        export.blocks += 1;
    }
    let descriptors = export.descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    Ok(Some(Offer { ticket: Ticket { sender, key: export.key }, first_page, descriptors }))
}

/// Ends the offer of a block, if there is one. Call it before the free.
#[inline]
pub(in crate::bridge) fn withdraw(address: u64) {
    if let Some(span) = SHARED_BLOCKS.take(address) {
        EXPORTS.lock().remove_block(span);
    }
}

impl Exports {
    fn add(&mut self, span: Span, device: usize, pages: Vec<MappedPage>) -> Result<()> {
        let gpu = gpu(device)?;
        let export = |page: &MappedPage| gpu.export_page(page.handle).map_err(refusal);
        let descriptors = match obstacle_to_stock_receivers(&pages, self.open_descriptors) {
            None => pages.iter().map(|page| export(page).map(out_of_the_way)).collect::<Result<_>>()?,
            // One export, so that a driver which cannot make any says so to the sender.
            Some(_) if std::env::var_os(RECEIVERS_VARIABLE).is_some_and(|value| value == "1") => {
                export(&pages[0]).map(|_| Vec::new())?
            }
            Some(obstacle) => {
                return Err(Error::InvalidArgument(format!(
                    "only a process that uses cudapool could open this tensor, since {obstacle}. Send a copy that was \
                     made under use_mem_pool; or, if every receiver has cudapool, set {RECEIVERS_VARIABLE}=1, as \
                     `cudapool run` does"
                )));
            }
        };
        let key = unguessable().map_err(refusal)?;
        self.open_descriptors += descriptors.len();
        self.spans_by_key.insert(key, span);
        self.by_span.insert(span, Export { key, device, pages, descriptors, blocks: 0, of_region: None });
        Ok(())
    }

    fn remove_block(&mut self, span: Span) {
        let Some(export) = self.by_span.get_mut(&span) else { return };
        export.blocks -= 1;
        if export.blocks == 0 {
            self.open_descriptors -= export.descriptors.len();
            self.spans_by_key.remove(&export.key);
            self.by_span.remove(&span);
        }
    }

    fn with_key(&self, key: u128) -> Option<&Export> {
        self.by_span.get(self.spans_by_key.get(&key)?)
    }
}

/// PyTorch without cudapool needs pages of one size, and a descriptor for each that stays open.
fn obstacle_to_stock_receivers(pages: &[MappedPage], open_descriptors: usize) -> Option<&'static str> {
    if pages.iter().any(|page| page.bytes != pages[0].bytes) {
        return Some("its pages differ in size");
    }
    let (needed, before) = ((open_descriptors + pages.len()) as u64, *FILE_LIMIT_BEFORE);
    let limit = libc::rlimit { rlim_cur: before.saturating_add(needed), ..file_limit() };
    // SAFETY: the argument is a local.
    let is_raised = limit.rlim_cur <= file_limit().rlim_cur
        || unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) } == 0;
    (!is_raised && needed > file_limit().rlim_cur / 2)
        .then_some("its pages need more open files than `ulimit -Hn` allows")
}

/// The program's own limit on open files. Ours come on top of that where the hard limit allows, and else take half.
static FILE_LIMIT_BEFORE: Lazy<u64> = Lazy::new(|| file_limit().rlim_cur);

fn file_limit() -> libc::rlimit {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the output is a local.
    unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) };
    limit
}

/// Gives a descriptor a high number if it can, since the program may need the low ones for `select`.
fn out_of_the_way(descriptor: OwnedFd) -> OwnedFd {
    let least = i32::try_from(*FILE_LIMIT_BEFORE).unwrap_or(i32::MAX).min(libc::FD_SETSIZE as i32);
    // SAFETY: the descriptor is open, and the copy is new.
    unsafe {
        let copy = libc::fcntl(descriptor.as_raw_fd(), libc::F_DUPFD_CLOEXEC, least);
        if copy < 0 { descriptor } else { OwnedFd::from_raw_fd(copy) }
    }
}

fn refusal(cause: impl std::fmt::Display) -> Error {
    Error::InvalidArgument(format!(
        "cannot share pages with another process ({cause}); allocate the tensor with expandable_segments:False"
    ))
}

/// Returns this process's name as a sender.
fn start_serving() -> io::Result<&'static u128> {
    static SENDER: OnceCell<u128> = OnceCell::new();
    SENDER.get_or_try_init(|| {
        let sender = unguessable()?;
        let listener = UnixListener::bind_addr(&socket_address(sender)?)?;
        thread::Builder::new().name("cudapool-share".into()).spawn(move || {
            for connection in listener.incoming() {
                // A failure is the receiver's to report. The pause is for a process that is out of descriptors.
                if connection.and_then(serve).is_err() {
                    thread::sleep(Duration::from_millis(10));
                }
            }
        })?;
        Ok(sender)
    })
}

fn serve(mut receiver: UnixStream) -> io::Result<()> {
    receiver.set_read_timeout(Some(PATIENCE)).and(receiver.set_write_timeout(Some(PATIENCE)))?;
    let mut key = [0; 16];
    receiver.read_exact(&mut key)?;
    let key = u128::from_ne_bytes(key);
    let pages = EXPORTS.lock().with_key(key).map(|export| export.pages.clone()).unwrap_or_default();
    receiver.write_all(&pages.iter().map(|page| page.bytes).sum::<u64>().to_ne_bytes())?;
    for page in pages {
        let descriptor = {
            let exports = EXPORTS.lock();
            let device = exports.with_key(key).ok_or(io::ErrorKind::NotFound)?.device;
            gpu(device).and_then(|gpu| Ok(gpu.export_page(page.handle)?)).map_err(io::Error::other)?
        };
        receiver.send_with_fd(&page.bytes.to_ne_bytes(), &[descriptor.as_raw_fd()])?;
    }
    Ok(())
}
