//! Catching SIGTERM and SIGUSR1 while any checkpointer wants them.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

const SIGNALS: [c_int; 2] = [libc::SIGTERM, libc::SIGUSR1];

static COUNT: AtomicU64 = AtomicU64::new(0);
static LATEST: AtomicI32 = AtomicI32::new(0);
static INSTALLED: Mutex<Option<Installed>> = Mutex::new(None);

struct Installed {
    listeners: usize,
    /// The actions to put back.
    previous: [libc::sigaction; 2],
    /// Whether a listener has acted on a signal.
    is_answered: bool,
    count_at_start: u64,
}

extern "C" fn catch(signal: c_int) {
    LATEST.store(signal, SeqCst);
    COUNT.fetch_add(1, SeqCst);
}

/// Sets a signal's action, and returns the one before.
fn replace(signal: c_int, action: &libc::sigaction) -> libc::sigaction {
    let mut previous = *action;
    // SAFETY: the action is either one that was in force, or `catch`, which only touches atomics.
    unsafe { libc::sigaction(signal, action, &mut previous) };
    previous
}

/// While one lives, the signals are counted and do not end the process.
pub(super) struct Listener {
    answered: u64,
}

impl Listener {
    pub(super) fn new() -> Self {
        let (mut installed, count) = (INSTALLED.lock(), COUNT.load(SeqCst));
        let install = || {
            // SAFETY: all zeros are a valid action, with an empty mask.
            let mut action: libc::sigaction = unsafe { std::mem::zeroed() };
            (action.sa_sigaction, action.sa_flags) =
                (catch as extern "C" fn(c_int) as usize, libc::SA_RESTART);
            let previous = SIGNALS.map(|signal| replace(signal, &action));
            Installed { listeners: 0, previous, is_answered: false, count_at_start: count }
        };
        installed.get_or_insert_with(install).listeners += 1;
        Self { answered: count }
    }

    pub(super) fn is_signalled(&self) -> bool {
        COUNT.load(SeqCst) != self.answered
    }

    /// Says that the signals so far have had their save.
    pub(super) fn answer(&mut self) {
        self.answered = COUNT.load(SeqCst);
        INSTALLED.lock().iter_mut().for_each(|installed| installed.is_answered = true);
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let last = INSTALLED.lock().take_if(|installed| {
            installed.listeners -= 1;
            if installed.listeners == 0 {
                SIGNALS
                    .iter()
                    .zip(&installed.previous)
                    .for_each(|(&signal, action)| _ = replace(signal, action));
            }
            installed.listeners == 0
        });
        // A signal that came too late for any step is still a request to end.
        if last.is_some_and(|it| !it.is_answered && COUNT.load(SeqCst) != it.count_at_start)
            && !std::thread::panicking()
        {
            // SAFETY: raising a signal touches no memory.
            unsafe { libc::raise(LATEST.load(SeqCst)) };
        }
    }
}
