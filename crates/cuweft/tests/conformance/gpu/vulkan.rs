//! Just enough Vulkan to export, signal and wait for semaphores.

use std::os::fd::{FromRawFd, OwnedFd};

use ash::khr::external_semaphore_fd;
use ash::vk;
use cuweft::{Device, Result, Semaphore, SemaphoreKind};

const NVIDIA: u32 = 0x10de;
const PATIENCE_NANOSECONDS: u64 = 5_000_000_000;

/// A Vulkan device. It and its semaphores last until the process ends.
pub(super) struct Vulkan {
    device: ash::Device,
    exporter: external_semaphore_fd::Device,
}

impl Vulkan {
    /// Opens the first NVIDIA GPU.
    pub(super) fn open() -> Self {
        // SAFETY: each description is complete, and outlives its call.
        unsafe {
            let entry = Box::leak(Box::new(ash::Entry::load().expect("the Vulkan loader")));
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
            let instance = entry
                .create_instance(
                    &vk::InstanceCreateInfo::default().application_info(&application),
                    None,
                )
                .unwrap();
            let mut gpus = instance.enumerate_physical_devices().unwrap().into_iter();
            let gpu =
                gpus.find(|&gpu| instance.get_physical_device_properties(gpu).vendor_id == NVIDIA);
            let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
            let extensions = [external_semaphore_fd::NAME.as_ptr()];
            let mut timelines =
                vk::PhysicalDeviceTimelineSemaphoreFeatures::default().timeline_semaphore(true);
            let description = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .enabled_extension_names(&extensions)
                .push_next(&mut timelines);
            let device = instance
                .create_device(gpu.expect("NVIDIA's Vulkan driver"), &description, None)
                .unwrap();
            Self {
                exporter: external_semaphore_fd::Device::new(&instance, &device),
                device,
            }
        }
    }

    /// A new semaphore, as Vulkan and as `gpu` know it.
    pub(super) fn share(
        &self,
        gpu: &Device,
        kind: SemaphoreKind,
    ) -> Result<(vk::Semaphore, Semaphore)> {
        let opaque = vk::ExternalSemaphoreHandleTypeFlags::OPAQUE_FD;
        let mut exported = vk::ExportSemaphoreCreateInfo::default().handle_types(opaque);
        let mut typed = vk::SemaphoreTypeCreateInfo::default().semaphore_type(match kind {
            SemaphoreKind::Binary => vk::SemaphoreType::BINARY,
            SemaphoreKind::Timeline => vk::SemaphoreType::TIMELINE,
        });
        // SAFETY: each description is complete, and the exported descriptor is the caller's.
        unsafe {
            let description = vk::SemaphoreCreateInfo::default()
                .push_next(&mut exported)
                .push_next(&mut typed);
            let semaphore = self.device.create_semaphore(&description, None).unwrap();
            let export = vk::SemaphoreGetFdInfoKHR::default()
                .semaphore(semaphore)
                .handle_type(opaque);
            let descriptor = OwnedFd::from_raw_fd(self.exporter.get_semaphore_fd(&export).unwrap());
            Ok((semaphore, gpu.import_semaphore(descriptor, kind)?))
        }
    }

    pub(super) fn signal(&self, timeline: vk::Semaphore, value: u64) {
        // SAFETY: each test signals rising values.
        unsafe {
            self.device.signal_semaphore(
                &vk::SemaphoreSignalInfo::default()
                    .semaphore(timeline)
                    .value(value),
            )
        }
        .unwrap();
    }

    /// Waits until a timeline has reached `value`, and returns what it is then.
    pub(super) fn wait(&self, timeline: vk::Semaphore, value: u64) -> u64 {
        let (timelines, values) = ([timeline], [value]);
        let wait = vk::SemaphoreWaitInfo::default()
            .semaphores(&timelines)
            .values(&values);
        // SAFETY: the semaphore is a timeline of this device.
        unsafe {
            self.device
                .wait_semaphores(&wait, PATIENCE_NANOSECONDS)
                .unwrap();
            self.device.get_semaphore_counter_value(timeline).unwrap()
        }
    }
}
