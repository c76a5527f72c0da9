//! Reads from an ELF binary which glibc it needs on a host.

use std::io;
use std::path::Path;

use crate::files;

/// How many bytes are searched for the loader's path and, below, for the names of symbol versions. Both are near the
/// start of a binary.
const LOADER_WITHIN: usize = 4 << 10;
const NAMES_WITHIN: usize = 256 << 10;

/// Returns the oldest version of glibc that can run a program, or `None` if the program is statically linked.
pub fn glibc(path: &Path) -> io::Result<Option<(u32, u32)>> {
    let head = files::read_up_to(path, NAMES_WITHIN)?;
    if !String::from_utf8_lossy(&head[..head.len().min(LOADER_WITHIN)]).contains("/ld-linux") {
        return Ok(None);
    }
    let version = |name: &[u8]| {
        let mut numbers = str::from_utf8(name.strip_prefix(b"GLIBC_")?).ok()?.split('.').map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    };
    Ok(head.split(|byte| *byte == 0).filter_map(version).max())
}

#[cfg(test)]
mod tests {
    #[test]
    fn this_test_is_static_and_the_systems_shell_is_not() {
        assert_eq!(super::glibc("/proc/self/exe".as_ref()).unwrap().is_none(), cfg!(target_feature = "crt-static"));
        assert!(super::glibc("/bin/sh".as_ref()).unwrap() >= Some((2, 14)));
    }
}
