//! The transport over MPI.
//!
//! It calls the C interface, because the `mpi` crate's requests panic when they are dropped
//! unfinished, and after a timeout they must be abandoned.

mod ending;

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit, take};
use std::ptr::null_mut;
use std::thread::{self, ThreadId};

use mpi::ffi;
use parking_lot::Mutex;

pub use ending::before_mpi_ends;
use ending::{Running, running};

use crate::{CommError, Communicator, Parcel, Result, Transport, launched_size};

const TAG: c_int = 0;

struct Mpi {
    /// Private, and never freed: freeing is collective, and a peer may be dead.
    comm: ffi::MPI_Comm,
    /// The one thread that may call, unless MPI allows all.
    only_thread: Option<ThreadId>,
    sending: Vec<(ffi::MPI_Request, Parcel)>,
    /// Each buffer is empty, with room for the message of the given sender and length.
    receiving: Vec<(ffi::MPI_Request, Vec<u8>, usize, usize)>,
}

// SAFETY: MPI handles belong to the process, and `usable` keeps calls to a thread that may make them.
unsafe impl Send for Mpi {}

fn check(code: c_int, call: &str) -> Result<()> {
    match code {
        0 => Ok(()),
        _ => Err(CommError(format!("{call} failed with MPI error {code}"))),
    }
}

fn ask(question: unsafe extern "C" fn(*mut c_int) -> c_int) -> c_int {
    let mut answer = 0;
    // SAFETY: only MPI's state queries are passed here, and they write one integer.
    unsafe { question(&mut answer) };
    answer
}

pub(crate) fn world() -> Result<Communicator> {
    static STARTING: Mutex<()> = Mutex::new(());
    let _one_at_a_time = STARTING.lock();
    let _running = running()?;
    let starts = ask(ffi::MPI_Initialized) == 0;
    // SAFETY: MPI has not been started, and null arguments are allowed.
    let world = unsafe {
        if starts {
            let level = ffi::RSMPI_THREAD_MULTIPLE;
            check(ffi::MPI_Init_thread(null_mut(), null_mut(), level, &mut 0), "MPI_Init_thread")?;
            ending::end_at_exit()?;
        }
        ffi::RSMPI_COMM_WORLD
    };
    let communicator = duplicate(world)?;
    match launched_size() {
        Some(launched) if launched > 1 && communicator.size() == 1 => Err(CommError(format!(
            "the launcher started {launched} ranks, but MPI sees only this one; \
             use the launcher of the MPI that this program was built with"
        ))),
        _ => Ok(communicator),
    }
}

pub(crate) fn duplicate(original: ffi::MPI_Comm) -> Result<Communicator> {
    let _running = running()?;
    let (mut comm, mut rank, mut size, mut is_inter) = (original, 0, 0, 0);
    // SAFETY: MPI is running, `original` is a live communicator, and the outputs are locals.
    let multiple = unsafe {
        check(ffi::MPI_Comm_test_inter(original, &mut is_inter), "MPI_Comm_test_inter")?;
        if is_inter != 0 {
            return Err(CommError("an MPI intercommunicator cannot be adopted".into()));
        }
        check(ffi::MPI_Comm_dup(original, &mut comm), "MPI_Comm_dup")?;
        check(
            ffi::MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN),
            "MPI_Comm_set_errhandler",
        )?;
        check(ffi::MPI_Comm_rank(comm, &mut rank), "MPI_Comm_rank")?;
        check(ffi::MPI_Comm_size(comm, &mut size), "MPI_Comm_size")?;
        ffi::RSMPI_THREAD_MULTIPLE
    };
    ending::watch()?;
    let only_thread = (ask(ffi::MPI_Query_thread) != multiple).then(|| thread::current().id());
    let (sending, receiving) = (Vec::new(), Vec::new());
    let transport = Mpi { comm, only_thread, sending, receiving };
    Ok(Communicator::new(rank as usize, size as usize, Box::new(transport)))
}

/// Whether the request has finished. It must not be tested again after that.
fn has_finished(request: &mut ffi::MPI_Request) -> Result<bool> {
    let mut finished = 0;
    // SAFETY: the request is live, and its buffer is kept until this returns true.
    check(unsafe { ffi::MPI_Test(request, &mut finished, ffi::RSMPI_STATUS_IGNORE) }, "MPI_Test")?;
    Ok(finished != 0)
}

impl Mpi {
    fn usable(&self) -> Result<Running> {
        if self.only_thread.is_some_and(|only| only != thread::current().id()) {
            return Err(CommError(
                "without MPI_THREAD_MULTIPLE, a communicator must stay on the thread that made it"
                    .into(),
            ));
        }
        running()
    }

    /// Starts receiving the next message, if one is announced.
    fn accept(&mut self) -> Result<bool> {
        let (mut found, mut len) = (0, 0);
        let (mut message, mut status) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: MPI writes `message` and `status` when it sets `found`. The buffer has room for
        // the message, and its allocation stays in `receiving` until the request has finished.
        unsafe {
            let (message, status, any) =
                (message.as_mut_ptr(), status.as_mut_ptr(), ffi::RSMPI_ANY_SOURCE);
            check(
                ffi::MPI_Improbe(any, TAG, self.comm, &mut found, message, status),
                "MPI_Improbe",
            )?;
            if found != 0 {
                let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
                check(ffi::MPI_Get_count(status, byte, &mut len), "MPI_Get_count")?;
                let mut buffer = Vec::<u8>::with_capacity(len as usize);
                let start = buffer.as_mut_ptr().cast();
                check(ffi::MPI_Imrecv(start, len, byte, message, &mut request), "MPI_Imrecv")?;
                self.receiving.push((request, buffer, (*status).MPI_SOURCE as usize, len as usize));
            }
        }
        Ok(found != 0)
    }
}

impl Transport for Mpi {
    fn send(&mut self, to: usize, parcel: Parcel) -> Result<()> {
        let _running = self.usable()?;
        let (start, len) = (parcel.bytes.as_ptr().cast(), parcel.bytes.len() as c_int);
        // SAFETY: the parcel's allocation stays in `sending` until the request has finished.
        unsafe {
            let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
            check(
                ffi::MPI_Isend(start, len, byte, to as c_int, TAG, self.comm, &mut request),
                "MPI_Isend",
            )?;
            self.sending.push((request, parcel));
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<(usize, Vec<u8>)>> {
        let _running = self.usable()?;
        for at in (0..self.sending.len()).rev() {
            if has_finished(&mut self.sending[at].0)? {
                self.sending.swap_remove(at);
            }
        }
        loop {
            for at in 0..self.receiving.len() {
                if has_finished(&mut self.receiving[at].0)? {
                    let (_, mut buffer, from, len) = self.receiving.remove(at);
                    // SAFETY: MPI has written `len` bytes.
                    unsafe { buffer.set_len(len) };
                    return Ok(Some((from, buffer)));
                }
            }
            if !self.accept()? {
                return Ok(None);
            }
        }
    }

    fn allows_threads(&self) -> bool {
        self.only_thread.is_none()
    }

    fn abandon(&mut self) {
        ending::abandon();
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // MPI calls cannot be cancelled, so it may still use these buffers.
        let (sending, receiving) = (take(&mut self.sending), take(&mut self.receiving));
        RETIRED.lock().push(ManuallyDrop::new(Self { sending, receiving, ..*self }));
    }
}

/// Transports that have been dropped. Their peers' goodbyes may come later.
static RETIRED: Mutex<Vec<ManuallyDrop<Mpi>>> = Mutex::new(Vec::new());

/// Takes what has come for them. MPICH prints a warning for each message that is left at its end.
fn drain_retired() {
    /// MPI may need several calls to notice a message that has arrived.
    const POLLS: usize = 64;
    for transport in RETIRED.lock().iter_mut() {
        for _ in 0..POLLS {
            while let Ok(Some(_)) = transport.poll() {}
        }
    }
}
