//! loom's atomics, of which any one use can be weakened to `Relaxed`.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::Location;
use std::sync::atomic::Ordering::{self, Relaxed};

type Site = &'static Location<'static>;

// A model's threads all run on the thread that started it.
thread_local! {
    static WEAKENED: Cell<Option<Site>> = Cell::default();
    static ORDERED: RefCell<BTreeSet<Site>> = RefCell::default();
}

/// Checks the models, and that they fail without any one of the `count` orderings that they use.
pub fn check_and_weaken(models: &'static [fn()], count: usize) {
    let check = |weakened| {
        let run = move || {
            WEAKENED.set(weakened);
            // With no bound it takes minutes. `LOOM_MAX_PREEMPTIONS` sets another.
            let mut checker = loom::model::Builder::new();
            checker.preemption_bound.get_or_insert(3);
            models.iter().for_each(|&model| checker.check(model));
            ORDERED.take()
        };
        std::thread::spawn(run).join()
    };
    let sites = check(None).expect("a model fails");
    assert_eq!(sites.len(), count, "{sites:#?}");
    for site in sites {
        assert!(check(Some(site)).is_err(), "no model needs {site}");
        println!("a model fails without the ordering at {site}");
    }
}

#[track_caller]
fn effective(ordering: Ordering) -> Ordering {
    let site = Location::caller();
    if ordering == Relaxed || WEAKENED.get() == Some(site) {
        return Relaxed;
    }
    ORDERED.with_borrow_mut(|sites| sites.insert(site));
    ordering
}

#[track_caller]
pub fn fence(ordering: Ordering) {
    if effective(ordering) != Relaxed {
        loom::sync::atomic::fence(ordering);
    }
}

macro_rules! atomics {
    ($($name:ident: $value:ty, $store:ident);+) => {$(
        #[derive(Default)]
        pub struct $name(loom::sync::atomic::$name);

        impl $name {
            #[track_caller]
            pub fn load(&self, ordering: Ordering) -> $value {
                self.0.load(effective(ordering))
            }

            #[track_caller]
            pub fn store(&self, value: $value, ordering: Ordering) {
                self.0.$store(value, effective(ordering));
            }
        }
    )+};
}

// loom lets a swap take effect after stores that follow the value it read, which the memory model
// forbids. Where there are swaps, storing by swap too keeps the writes in one order.
atomics!(AtomicBool: bool, swap; AtomicU32: u32, store);

impl AtomicBool {
    #[track_caller]
    pub fn swap(&self, value: bool, ordering: Ordering) -> bool {
        self.0.swap(value, effective(ordering))
    }
}
