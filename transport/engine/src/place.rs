//! Copying into memory that a GPU is polling.

/// Copies `bytes` to `to`, storing each aligned 8-byte word at once. `memcpy` promises no such thing.
///
/// # Safety
/// `to` is valid for that many bytes, and does not overlap them.
#[inline]
pub(crate) unsafe fn place(bytes: &[u8], to: *mut u8) {
    let (head, rest) = bytes.split_at(to.align_offset(size_of::<u64>()).min(bytes.len()));
    let (words, tail) = rest.as_chunks();
    // SAFETY: the three parts together are as long as `bytes`, and the words start aligned.
    unsafe {
        place_bytes(head, to);
        let aligned = to.add(head.len()).cast::<u64>();
        for (index, word) in words.iter().enumerate() {
            aligned.add(index).write_volatile(u64::from_ne_bytes(*word));
        }
        place_bytes(tail, aligned.add(words.len()).cast());
    }
}

#[inline]
unsafe fn place_bytes(bytes: &[u8], to: *mut u8) {
    for (index, &byte) in bytes.iter().enumerate() {
        // SAFETY: as for `place`.
        unsafe { to.add(index).write_volatile(byte) };
    }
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
