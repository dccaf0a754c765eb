//! A private, rotated log file that many processes can append to.

mod queue;

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
#[cfg(unix)]
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::PathBuf;

pub(crate) use queue::after_fork;
pub use queue::flush;

const OLD_FILES_KEPT: u32 = 3;

/// Scrubs a JSON object, which is not empty, and queues it as a line of the audit log, with the time and the process.
pub fn audit(path: PathBuf, facts: &[u8], max_bytes: u64) {
    let (time, pid) = (jiff::Timestamp::now().display_with_offset(jiff::tz::Offset::UTC), std::process::id());
    let head = format!(r#"{{"version":1,"time":"{time:.3}","pid":{pid},"#);
    let note_dropped = |bytes| format!("{{\"version\":1,\"event\":\"dropped\",\"bytes\":{bytes}}}\n");
    let line = [head.as_bytes(), &crate::secrets::scrub(&facts[1..]), b"\n"].concat();
    RotatingLog { path, max_bytes, note_dropped }.queue(&line);
}

/// Holds no descriptor between writes, so it needs no closing and follows another process's rotation.
#[derive(Debug, Clone)]
pub struct RotatingLog {
    pub path: PathBuf,
    pub max_bytes: u64,
    /// Makes the line that stands for so many bytes, which came faster than they could be written.
    pub note_dropped: fn(usize) -> String,
}

impl RotatingLog {
    /// Appends whole lines in one write, which the system keeps apart from other processes' writes.
    fn append(&self, lines: &[u8]) -> io::Result<()> {
        let mut file = self.open()?;
        file.write_all(lines)?;
        if file.metadata()?.len() >= self.max_bytes {
            self.rotate(&file)?;
        }
        Ok(())
    }

    fn open(&self) -> io::Result<File> {
        let (mut file, mut folder) = (OpenOptions::new(), DirBuilder::new());
        file.create(true).read(true).append(true);
        #[cfg(unix)]
        {
            file.mode(0o600);
            folder.mode(0o700);
        }
        match (file.open(&self.path), self.path.parent()) {
            (Err(error), Some(parent)) if error.kind() == io::ErrorKind::NotFound => {
                folder.recursive(true).create(parent)?;
                file.open(&self.path)
            }
            (opened, _) => opened,
        }
    }

    fn rotate(&self, full: &File) -> io::Result<()> {
        // Whoever holds the lock is rotating; if they have finished, the path names a newer, smaller file.
        if full.try_lock().is_err() || !fs::metadata(&self.path).is_ok_and(|now| now.len() >= self.max_bytes) {
            return Ok(());
        }
        let old = |age: u32| self.path.with_added_extension(age.to_string());
        for age in (1..OLD_FILES_KEPT).rev().filter(|&age| old(age).exists()) {
            fs::rename(old(age), old(age + 1))?;
        }
        fs::rename(&self.path, old(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rotation_keeps_the_newest_lines() {
        let folder = tempfile::tempdir().unwrap();
        let log = RotatingLog { path: folder.path().join("logs/a.log"), max_bytes: 4, note_dropped: |_| String::new() };
        for digit in 0..9 {
            log.append(format!("{digit}\n").as_bytes()).unwrap();
        }
        let read = |name: &str| fs::read_to_string(folder.path().join("logs").join(name)).ok();
        assert_eq!(read("a.log").unwrap(), "8\n");
        assert_eq!(read("a.log.1").unwrap(), "6\n7\n");
        assert_eq!(read("a.log.3").unwrap(), "2\n3\n");
        assert_eq!(read("a.log.4"), None);
    }
}
