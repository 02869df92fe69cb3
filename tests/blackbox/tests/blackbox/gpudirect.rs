//! GPU memory, played by host memory that the strict provider treats as such.

use std::os::fd::AsRawFd;

use nccl_net_host::Buffer;
use nccl_net_host::sys::{PTR_CUDA, PTR_DMABUF, PTR_HOST};
use ofi_blackbox::*;

use crate::common::*;

scenarios! {
    gpudirect: [gpu_memory_is_registered_and_flushed, host_memory_and_dma_bufs_work_beside_it],
}

fn count_on_gpu(job: &Job, kind: &str) -> usize {
    let events = job.strict.events(kind).unwrap();
    events.iter().filter(|it| it["memory"] == "cuda").count()
}

fn gpu_memory_is_registered_and_flushed(job: &Job) {
    job.record();
    job.set("OFI_NCCL_GDR_FLUSH_DISABLE", "1");
    job.pair(send_briefly, receive_briefly);
    assert!(count_on_gpu(job, "register") >= 2);
    assert_eq!(job.strict.events("read").unwrap(), []);

    job.unset("OFI_NCCL_GDR_FLUSH_DISABLE");
    job.pair(send_briefly, receive_briefly);
    let reads = job.strict.events("read").unwrap().len();
    let messages = Plan::BRIEF.count as usize;
    assert!(
        (messages..=messages * job.fabric.rails).contains(&reads),
        "{reads} reads"
    );
}

/// LL's send buffers stay in host memory. NCCL closes a DMA-BUF as soon as it is registered.
fn host_memory_and_dma_bufs_work_beside_it(job: &Job) {
    const LEN: usize = 320 * KIB;
    job.record();
    job.run(|rank| {
        let (sender, receiver) = loopback(rank.context(), 0).unwrap();
        let source = Memory::register(&sender, Buffer::new(LEN).unwrap(), PTR_HOST).unwrap();
        let buffer = Buffer::new(LEN).unwrap();
        let offered = rank.context().properties(0).unwrap().supports(PTR_DMABUF);
        rank.post("offered", offered);
        let file = std::fs::File::create_new("dma-buf").unwrap();
        file.set_len(LEN as u64).unwrap();
        let data = buffer.as_ptr().cast();
        // SAFETY: the buffer outlives the region, and the provider takes any file for a DMA-BUF.
        let sink = unsafe {
            match offered {
                true => receiver.register_dma_buf(data, LEN, PTR_CUDA, 0, file.as_raw_fd()),
                false => receiver.register_raw(data, LEN, PTR_CUDA),
            }
        };
        let sink = sink.unwrap();
        drop(file);
        for size in [8, LEN] {
            source.write(0, size as u64, size);
            let mut request = post_receive(&receiver, &[sink.all()]);
            send(&sender, source.span(0..size)).unwrap();
            assert_eq!(complete(&mut request).unwrap(), [size]);
            assert!(buffer.read(0..size) == pattern(size as u64, size));
        }
    });
    // libfabric has had FI_MR_DMABUF since 1.20.
    let library = libfabric_sys::Library::open().unwrap();
    let expected = (library.version)() >= libfabric_sys::fi_version(1, 20);
    assert_eq!(job.read::<bool>("offered"), expected);
    let events = job.strict.events("register").unwrap();
    assert_eq!(
        events
            .iter()
            .any(|it| ["1", "true"].contains(&it["dmabuf"].as_str())),
        expected
    );
}
