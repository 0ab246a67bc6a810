//! Plans as plain values. No driver call is made for memory: the books are told that each succeeded.

use std::sync::Arc;

use super::calls::{Call, PageRef};
use super::pages::{PagePlan, Source};
use super::release::{Release, plan_release};
use super::step::{Step, Tried, next_step};
use crate::allocators::pool::books::{Books, Request};
use crate::allocators::pool::commit;
use crate::allocators::pool::execute::Executed;
use crate::device::{PageHandle, SimDevice, Stream};
use crate::support::units::{GIB, MIB};

const BASE: u64 = 1 << 40;

fn mib(start: u64, end: u64) -> std::ops::Range<u64> {
    BASE + start * MIB..BASE + end * MIB
}

fn books(settings: &str) -> Books {
    let mut books = Books::new(Arc::new(SimDevice::new(GIB)), settings.parse().unwrap()).unwrap();
    let arena = request(&mut books, 2).arena;
    commit::add_reserved(&mut books, arena, mib(0, 2000), Some(20 * MIB));
    books
}

fn request(books: &mut Books, request_mib: u64) -> Request {
    let stream = books.resolve(books.order.key(Stream::LEGACY));
    books.request(request_mib * MIB, stream, false)
}

fn observed() -> Tried {
    Tried { observe: true, ask_for_room: true, ..Tried::default() }
}

/// The first step after the addresses are chosen.
fn step(books: &mut Books, request_mib: u64, tried: Tried) -> (Request, Step) {
    let request = request(books, request_mib);
    loop {
        let place = books.heap.find_place(request.arena, request.bytes, request.fit);
        match next_step(books, &request, place, &tried) {
            Step::Grow(first) => commit::grow(books, first, request.bytes),
            step => return (request, step),
        }
    }
}

fn allocate(books: &mut Books, request_mib: u64) -> (u64, PagePlan) {
    let (request, Step::Back(plan)) = step(books, request_mib, observed()) else { panic!("no plan") };
    let created = (0..plan.pages.len() as u64).map(PageHandle).collect();
    let block = commit::claim_pages(books, &request, &plan);
    let executed = Executed { count: plan.calls.len(), created, outcome: Ok(()) };
    (commit::commit_pages(books, &plan, block, &executed).unwrap(), plan)
}

#[test]
fn a_first_block_creates_maps_and_opens_its_pages() {
    let create = Call::Create { bytes: 20 * MIB, is_small: false };
    let [low, high] =
        [0, 1].map(|page| Call::Map(mib(20 * page, 20 * page + 20), PageRef::New(page as usize)));
    assert_eq!(
        allocate(&mut books(""), 30).1.calls,
        [create.clone(), create, low, high, Call::Grant(mib(0, 40))]
    );
}

#[test]
fn past_a_budget_idle_pages_move_and_then_return_for_nothing() {
    let mut books = books("max_waste:0.03");
    let (gap, _wall) = (allocate(&mut books, 40).0, allocate(&mut books, 20));
    books.free(gap, None);
    let (wide, plan) = allocate(&mut books, 60);
    let moved = |page, from| Source::Moved(page, BASE + from * MIB);
    assert_eq!(
        plan.pages,
        [(mib(60, 80), Source::New), (mib(80, 100), moved(0, 0)), (mib(100, 120), moved(1, 20))]
    );

    books.free(wide, None);
    let plan = allocate(&mut books, 40).1;
    assert_eq!(
        (plan.pages, plan.calls),
        (vec![(mib(0, 20), moved(0, 80)), (mib(20, 40), moved(1, 100))], vec![])
    );
}

#[test]
fn a_full_device_tries_its_remedies_in_order() {
    let mut books = books("move_pages:False,memory_limit_mb:100");
    let (gap, _wall) = (allocate(&mut books, 60).0, allocate(&mut books, 20));
    books.free(gap, None);
    let mut tried = observed();
    let mut next = |change: fn(&mut Tried)| {
        change(&mut tried);
        step(&mut books, 80, tried).1
    };
    assert_eq!(next(|_| ()), Step::Trim);
    assert!(matches!(next(|tried| tried.trim = true), Step::ReleaseFinished(_)));
    assert_eq!(next(|tried| tried.release_finished = true), Step::Wait);
    assert_eq!(next(|tried| tried.wait = true), Step::ReleaseAll(Release::EVERYTHING));
    assert_eq!(next(|tried| tried.release_all = true), Step::Fail);
}

#[test]
fn only_pages_whose_last_free_has_finished_are_released() {
    let mut books = books("");
    let blocks = [(); 3].map(|()| allocate(&mut books, 20).0);
    books.free(blocks[2], None);
    books.free(blocks[0], None);
    let released = |finished| plan_release(&books, &Release::IDLE, (finished, 0), false).pages;
    assert_eq!([released(0), released(1), released(2)], [vec![], vec![2], vec![0, 2]]);
}
