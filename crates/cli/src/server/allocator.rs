//! Keeps glibc from handing request buffers back to the kernel as soon as they are freed.
//!
//! With its defaults, most buffers of a large request are faulted in and zeroed afresh, which was 7 to 9% of a busy
//! broker's CPU time in a profile. With these it is under 1%.

/// Smaller blocks come from the heap, and not from a mapping of their own.
const MMAP_THRESHOLD_BYTES: i32 = 4 << 20;
/// How much free memory a heap may keep at its top.
const TRIM_THRESHOLD_BYTES: i32 = 32 << 20;

/// Call it before any other thread is started.
#[allow(unsafe_code)]
pub(super) fn tune() {
    // SAFETY: `mallopt` takes no pointers, and only sets the allocator's parameters, under its lock. A value that it
    // refuses leaves the default in force.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, MMAP_THRESHOLD_BYTES);
        libc::mallopt(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
    }
}
