//! Appends to a file that others append to as well, and that any of them may leave torn.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use super::Clock;
use super::blocks::{self, HEAD_LEN, Head, Interface};
use super::lock::{self, Byte, Mode};
use super::seen::{self, Seen};

/// How long to wait for the turn. Whoever holds it for longer is stopped, as in a debugger.
const PATIENCE: Duration = Duration::from_secs(1);

/// The files that this process has captured to, which its later devices add to.
static STARTED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

#[derive(Debug)]
pub(super) struct SharedFile {
    file: File,
    path: PathBuf,
    /// The end of the last block that we know to be whole.
    end: u64,
    seen: Seen,
    /// Whether the last wait for the turn was in vain.
    impatient: bool,
    failed: bool,
}

/// The right to append, with all of the file's recent packets seen.
pub(super) struct Turn<'a> {
    shared: &'a mut SharedFile,
    locked: bool,
}

impl SharedFile {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        if path.metadata().is_ok_and(|status| !status.is_file()) {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "it is not a regular file; to watch a capture live, use `tail -c +1 -f FILE`",
            ));
        }
        let file = File::options().read(true).append(true).create(true).open(path)?;
        let preamble = blocks::preamble();
        let (path, end) = (path.to_owned(), preamble.len() as u64);
        let mut this =
            Self { file, path, end, seen: Seen::default(), impatient: false, failed: false };
        this.lock()?;
        let file = &this.file;
        let identity = this.path.canonicalize()?;
        let mut started = STARTED.lock().unwrap_or_else(PoisonError::into_inner);
        let is_new = !started.contains(&identity);
        let mut start = vec![0; preamble.len()];
        let is_capture = file.read_exact_at(&mut start, 0).is_ok() && start == preamble;
        if !is_capture || is_new && lock::set(file, Byte::Presence, Mode::Alone)? {
            file.set_len(0)?;
            (&*file).write_all(&preamble)?;
        }
        started.extend(is_new.then_some(identity));
        lock::set(file, Byte::Presence, Mode::Shared)?;
        lock::set(file, Byte::Turn, Mode::Unlocked)?;
        Ok(this)
    }

    /// Waits for the turn, but not for ever.
    fn lock(&mut self) -> io::Result<bool> {
        let mut started = None;
        while !lock::set(&self.file, Byte::Turn, Mode::Alone)? {
            if self.impatient || started.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
                self.impatient = true;
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(20));
        }
        self.impatient = false;
        Ok(true)
    }

    /// Runs `work` in our turn. An error ends the recording, never the traffic.
    pub(super) fn with_turn(&mut self, work: impl FnOnce(&mut Turn<'_>) -> io::Result<()>) {
        if self.failed {
            return;
        }
        let outcome = self.lock().and_then(|locked| {
            // Without the lock, appending is still atomic; only mending is unsafe.
            let outcome =
                self.catch_up(locked).and_then(|()| work(&mut Turn { shared: self, locked }));
            lock::set(&self.file, Byte::Turn, Mode::Unlocked).and(outcome)
        });
        if let Err(error) = outcome {
            self.failed = true;
            let path = self.path.display();
            let _ = writeln!(io::stderr(), "softrnic: the capture {path} ends here: {error}");
        }
    }

    /// Reads what others have appended, and cuts off a torn block at the end if `may_mend`.
    fn catch_up(&mut self, may_mend: bool) -> io::Result<()> {
        let size = self.file.metadata()?.len();
        if size < self.end {
            return Err(io::Error::other("something else has shortened the file"));
        }
        if size - self.end > 1 << 20 {
            self.end = self.start_of_recent(size).unwrap_or(self.end);
        }
        let mut bytes = [0; HEAD_LEN];
        while self.end < size {
            let len = self.file.read_at(&mut bytes, self.end)?;
            match Head::parse(&bytes[..len]).filter(|head| head.block_len <= size - self.end) {
                Some(head) => {
                    self.seen.note(head.interface, head.packet);
                    self.end += head.block_len;
                }
                None if may_mend => return self.file.set_len(self.end),
                None => break,
            }
        }
        Ok(())
    }

    /// Walks back from `size` over as many blocks as are worth seeing. `None` if the end is torn.
    fn start_of_recent(&self, size: u64) -> Option<u64> {
        let word = |at: u64| {
            let mut bytes = [0; 4];
            self.file.read_exact_at(&mut bytes, at).ok()?;
            Some(u64::from(u32::from_le_bytes(bytes)))
        };
        let mut at = size;
        for _ in 0..seen::CAPACITY {
            let len = word(at - 4).filter(|&len| len >= 32)?;
            at = at.checked_sub(len).filter(|&at| at > self.end && word(at + 4) == Some(len))?;
        }
        Some(at)
    }
}

impl Turn<'_> {
    pub(super) fn seen(&mut self) -> &mut Seen {
        &mut self.shared.seen
    }

    pub(super) fn append(
        &mut self,
        clock: Clock,
        interface: Interface,
        packet: &[u8],
        comments: &[String],
    ) -> io::Result<()> {
        let nanos = match clock {
            Clock::Wall => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
            Clock::Simulated(now) => now.nanos(),
        };
        let block = blocks::packet(nanos, interface, packet, comments);
        let shared = &mut *self.shared;
        let written = shared.file.write_all(&block);
        if !self.locked || written.is_err() {
            return shared.catch_up(self.locked).and(written);
        }
        shared.seen.note(interface, packet);
        shared.end += block.len() as u64;
        Ok(())
    }
}
