//! Keeps glibc's allocator from holding on to what lists and checks have freed.

/// Call before any thread is started.
pub fn configure() {
    #[cfg(target_env = "gnu")]
    // SAFETY: neither call has preconditions.
    unsafe {
        // What one thread frees, another can use.
        libc::mallopt(libc::M_ARENA_MAX, 1);
        // A fixed threshold, so that a large buffer goes back to the kernel when it is freed.
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

pub(super) fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call has no preconditions, and takes the allocator's lock itself.
    unsafe {
        libc::malloc_trim(0);
    }
}
