//! The transport over MPI.
//!
//! It calls the C interface, because the `mpi` crate's requests panic when they are dropped
//! unfinished, and after a timeout they must be abandoned.

mod calls;
mod finalize;

use std::ffi::c_int;
use std::mem::{ManuallyDrop, MaybeUninit, take};
use std::ptr::null_mut;
use std::thread::{self, ThreadId};

use mpi::ffi;
use parking_lot::Mutex;

use calls::{call, has_finished, query};
pub use finalize::before_mpi_ends;
use finalize::{Running, running};

use crate::channel::Channel;
use crate::error::{CommError, Result};
use crate::launcher::launched_size;
use crate::transport::{OutgoingMessage, Transport};

const TAG: c_int = 0;

struct Mpi {
    /// A private communicator. It is never freed: freeing is collective, and a peer may be dead.
    comm: ffi::MPI_Comm,
    /// The only thread that may call MPI, or `None` with `MPI_THREAD_MULTIPLE`.
    only_thread: Option<ThreadId>,
    sending: Vec<(ffi::MPI_Request, OutgoingMessage)>,
    /// Each buffer is empty, with room for the message of the given sender and length.
    receiving: Vec<(ffi::MPI_Request, Vec<u8>, usize, usize)>,
}

// SAFETY: MPI handles belong to the process, and `usable` keeps calls to a thread that may make them.
unsafe impl Send for Mpi {}

impl Channel {
    /// All ranks of the MPI job. Starts MPI unless the program has, and then ends it at exit.
    pub fn mpi() -> Result<Self> {
        static STARTING: Mutex<()> = Mutex::new(());
        let _one_at_a_time = STARTING.lock();
        let _running = running()?;
        let starts = query(ffi::MPI_Initialized) == 0;
        // SAFETY: MPI has not been started, and null arguments are allowed.
        let world = unsafe {
            if starts {
                let level = ffi::RSMPI_THREAD_MULTIPLE;
                call!(MPI_Init_thread(null_mut(), null_mut(), level, &mut 0))?;
                finalize::at_exit()?;
            }
            ffi::RSMPI_COMM_WORLD
        };
        let channel = duplicate(world)?;
        match launched_size() {
            Some(launched) if launched > 1 && channel.size() == 1 => Err(CommError(format!(
                "the launcher started {launched} ranks, but MPI sees only this one; \
                 use the launcher of the MPI that this program was built with"
            ))),
            _ => Ok(channel),
        }
    }

    /// The ranks of an MPI communicator, on a private copy of it.
    pub fn adopt(communicator: &impl mpi::traits::Communicator) -> Result<Self> {
        duplicate(communicator.as_raw())
    }
}

fn duplicate(original: ffi::MPI_Comm) -> Result<Channel> {
    let _running = running()?;
    let (mut comm, mut rank, mut size, mut is_inter) = (original, 0, 0, 0);
    // SAFETY: MPI is running, `original` is a live communicator, and the outputs are locals.
    let multiple = unsafe {
        call!(MPI_Comm_test_inter(original, &mut is_inter))?;
        if is_inter != 0 {
            return Err(CommError("an MPI intercommunicator cannot be adopted".into()));
        }
        call!(MPI_Comm_dup(original, &mut comm))?;
        call!(MPI_Comm_set_errhandler(comm, ffi::RSMPI_ERRORS_RETURN))?;
        call!(MPI_Comm_rank(comm, &mut rank))?;
        call!(MPI_Comm_size(comm, &mut size))?;
        ffi::RSMPI_THREAD_MULTIPLE
    };
    finalize::watch(drain_dropped)?;
    let only_thread = (query(ffi::MPI_Query_thread) != multiple).then(|| thread::current().id());
    let transport = Mpi { comm, only_thread, sending: Vec::new(), receiving: Vec::new() };
    Ok(Channel::new(rank as usize, size as usize, Box::new(transport)))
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

    /// Starts receiving the next message, if a probe finds one.
    fn accept(&mut self) -> Result<bool> {
        let (mut found, mut len) = (0, 0);
        let (mut message, mut status) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        // SAFETY: MPI writes `message` and `status` when it sets `found`. The buffer has room for
        // the message, and its allocation stays in `receiving` until the request has finished.
        unsafe {
            let (message, status, any) =
                (message.as_mut_ptr(), status.as_mut_ptr(), ffi::RSMPI_ANY_SOURCE);
            call!(MPI_Improbe(any, TAG, self.comm, &mut found, message, status))?;
            if found != 0 {
                let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
                call!(MPI_Get_count(status, byte, &mut len))?;
                let mut buffer = Vec::<u8>::with_capacity(len as usize);
                let start = buffer.as_mut_ptr().cast();
                call!(MPI_Imrecv(start, len, byte, message, &mut request))?;
                self.receiving.push((request, buffer, (*status).MPI_SOURCE as usize, len as usize));
            }
        }
        Ok(found != 0)
    }
}

impl Transport for Mpi {
    fn send(&mut self, to: usize, message: OutgoingMessage) -> Result<()> {
        let _running = self.usable()?;
        let (start, len) = (message.bytes.as_ptr().cast(), message.bytes.len() as c_int);
        // SAFETY: the message's allocation stays in `sending` until the request has finished.
        unsafe {
            let (byte, mut request) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_REQUEST_NULL);
            call!(MPI_Isend(start, len, byte, to as c_int, TAG, self.comm, &mut request))?;
            self.sending.push((request, message));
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
        finalize::abandon();
    }
}

impl Drop for Mpi {
    fn drop(&mut self) {
        // MPI calls cannot be cancelled, so it may still use these buffers.
        let (sending, receiving) = (take(&mut self.sending), take(&mut self.receiving));
        DROPPED.lock().push(ManuallyDrop::new(Self { sending, receiving, ..*self }));
    }
}

/// Transports that have been dropped. Their peers' `Goodbye` messages may still arrive.
static DROPPED: Mutex<Vec<ManuallyDrop<Mpi>>> = Mutex::new(Vec::new());

/// Receives those messages, since MPICH warns of each one that is left at `MPI_Finalize`.
fn drain_dropped() {
    /// MPI may need several calls to notice a message that has arrived.
    const POLLS: usize = 64;
    for transport in DROPPED.lock().iter_mut() {
        for _ in 0..POLLS {
            while let Ok(Some(_)) = transport.poll() {}
        }
    }
}
