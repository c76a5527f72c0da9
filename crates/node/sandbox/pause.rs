//! The first process of every pod. It holds the pod's namespaces open and does nothing else.

use std::ffi::c_int;

const SIGINT: c_int = 2;
const SIGTERM: c_int = 15;
const SIGCHLD: c_int = 17;
const SIG_IGN: usize = 1;

unsafe extern "C" {
    fn signal(number: c_int, handler: usize) -> usize;
    safe fn pause() -> c_int;
    safe fn _exit(status: c_int) -> !;
}

extern "C" fn leave(_: c_int) {
    _exit(0)
}

fn main() {
    // SAFETY: the handler calls only `_exit`, which a signal handler may call.
    unsafe {
        // Process 1 gets no signal that it has no handler for.
        signal(SIGINT, leave as extern "C" fn(c_int) as usize);
        signal(SIGTERM, leave as extern "C" fn(c_int) as usize);
        // The kernel then reaps the orphans of a pod that shares its process namespace.
        signal(SIGCHLD, SIG_IGN);
    }
    loop {
        pause();
    }
}
