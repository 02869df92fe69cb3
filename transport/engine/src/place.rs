//! Copying into memory that a GPU is polling.

/// Stored whole when aligned, on x86 with AVX; Arm stores each of its halves whole.
#[cfg(target_arch = "x86_64")]
type Vector = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Vector = std::arch::aarch64::uint64x2_t;

/// Copies `bytes` to `to`, storing each aligned 8-byte word at once. `memcpy` promises no such thing.
///
/// # Safety
/// `to` is valid for that many bytes, and does not overlap them.
#[inline(always)]
pub(crate) unsafe fn place(mut bytes: &[u8], mut to: *mut u8) {
    // SAFETY: each step takes from `bytes` as much as it moves `to`, which the steps before it align.
    unsafe {
        if !to.cast::<Vector>().is_aligned() {
            let to_word = to.align_offset(align_of::<u64>());
            copy_as::<u8>(&mut bytes, &mut to, to_word);
            let to_vector = to.align_offset(align_of::<Vector>());
            copy_as::<u64>(&mut bytes, &mut to, to_vector);
        }
        copy_as::<Vector>(&mut bytes, &mut to, usize::MAX);
        copy_as::<u64>(&mut bytes, &mut to, size_of::<u64>());
        copy_as::<u8>(&mut bytes, &mut to, size_of::<u64>() - 1);
    }
}

/// Copies as many `T`s as fit in `bytes` and in `limit`, and steps past them.
///
/// # Safety
/// As for `place`. Any bytes are a valid `T`, and `to` is aligned for one if one is copied.
#[inline(always)]
unsafe fn copy_as<T>(bytes: &mut &[u8], to: &mut *mut u8, limit: usize) {
    let count = bytes.len().min(limit) / size_of::<T>();
    let (from, into) = (bytes.as_ptr().cast::<T>(), to.cast::<T>());
    for index in 0..count {
        // SAFETY: the caller vouches for it.
        unsafe {
            into.add(index)
                .write_volatile(from.add(index).read_unaligned())
        };
    }
    *bytes = &bytes[count * size_of::<T>()..];
    *to = to.wrapping_add(count * size_of::<T>());
}

#[cfg(test)]
mod tests {
    #[test]
    fn copies_exactly_at_every_alignment_and_length() {
        let source: Vec<u8> = (1..=200).collect();
        for (start, len) in
            (0..40).flat_map(|start| (0..=source.len()).map(move |len| (start, len)))
        {
            let (mut target, mut expected) = ([0; 256], [0; 256]);
            expected[start..start + len].copy_from_slice(&source[..len]);
            // SAFETY: 40 + 200 bytes fit in the target.
            unsafe { super::place(&source[..len], target[start..].as_mut_ptr()) };
            assert_eq!(target, expected, "{len} bytes at {start}");
        }
    }
}
