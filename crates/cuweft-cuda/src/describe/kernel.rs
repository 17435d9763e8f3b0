//! A launch: its function, shape, arguments and attributes.

use std::ffi::c_void;
use std::ptr;

use cuweft_backend::Result;
use cuweft_ir::{
    AccessWindow, ArgumentSlot, Attributes, CachePreference, ClusterPolicy, Condition, KernelFacts,
    Launch, PackedLaunch, Shape, View,
};

use super::{Locate, Scratch};
use crate::Version;
use crate::context::Context;
use crate::driver::sys::{
    CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT,
    CU_LAUNCH_PARAM_END_AS_INT, CUDA_KERNEL_NODE_PARAMS, CUaccessPolicyWindow, CUaccessProperty,
    CUclusterSchedulingPolicy, CUdevice_attribute, CUlaunchAttribute, CUlaunchAttributeID as Id,
    CUlaunchAttributeValue,
};
use crate::module::Function;

impl Scratch {
    /// Also lifts those limits of the function that the launch is past.
    #[inline]
    pub(crate) fn kernel(
        &mut self,
        launch: &Launch,
        address_of: impl Fn(&View) -> u64,
        handle_of: impl Fn(&Condition) -> u64,
    ) -> Result<CUDA_KERNEL_NODE_PARAMS> {
        let (function, facts) = (Function::of(&launch.kernel), &launch.kernel.facts);
        function.allow_shared_bytes(launch.shape.shared_bytes)?;
        if let Some(cluster) = launch.attributes.cluster.or(facts.required_cluster) {
            function.allow_cluster(cluster)?;
        }
        launch.resolve(&mut self.arguments, address_of, handle_of);
        Ok(self.one_by_one(function, facts, &launch.shape))
    }

    /// A packed launch has no attributes or dynamic shared memory, so it is past no limit. Not being
    /// cooperative, it can give its arguments in one piece, which the driver takes sooner.
    #[inline]
    pub(crate) fn packed(
        &mut self,
        launch: PackedLaunch<'_>,
        address_of: impl Fn(&View) -> u64,
    ) -> CUDA_KERNEL_NODE_PARAMS {
        let (kernel, function) = (launch.kernel(), Function::of(launch.kernel()));
        launch.resolve(&mut self.arguments, address_of);
        if !function.keeps_layout {
            return self.one_by_one(function, &kernel.facts, launch.shape());
        }
        self.argument_bytes = kernel.facts.argument_bytes() as usize;
        assert!(self.arguments.len() >= self.argument_bytes);
        let key = |key: u32| ptr::without_provenance_mut(key as usize);
        self.pointers.clear();
        self.pointers.extend([
            key(CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT),
            self.arguments.as_mut_ptr().cast(),
            key(CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT),
            (&raw mut self.argument_bytes).cast(),
            key(CU_LAUNCH_PARAM_END_AS_INT),
        ]);
        let mut params = without_arguments(function, launch.shape());
        if self.argument_bytes > 0 {
            params.extra = self.pointers.as_mut_ptr();
        }
        params
    }

    /// Points to each of the arguments that it now holds, so that the driver lays them out.
    fn one_by_one(
        &mut self,
        function: &Function,
        facts: &KernelFacts,
        shape: &Shape,
    ) -> CUDA_KERNEL_NODE_PARAMS {
        // The driver reads an argument's size behind its pointer.
        assert!(self.arguments.len() >= facts.argument_bytes() as usize);
        let first = self.arguments.as_mut_ptr();
        let pointer =
            |slot: &ArgumentSlot| first.wrapping_add(slot.offset as usize).cast::<c_void>();
        self.pointers.clear();
        self.pointers.extend(facts.arguments.iter().map(pointer));
        let mut params = without_arguments(function, shape);
        if !facts.arguments.is_empty() {
            params.kernelParams = self.pointers.as_mut_ptr();
        }
        params
    }
}

#[inline]
fn without_arguments(function: &Function, shape: &Shape) -> CUDA_KERNEL_NODE_PARAMS {
    CUDA_KERNEL_NODE_PARAMS {
        func: function.raw(),
        gridDimX: shape.grid[0],
        gridDimY: shape.grid[1],
        gridDimZ: shape.grid[2],
        blockDimX: shape.block[0],
        blockDimY: shape.block[1],
        blockDimZ: shape.block[2],
        sharedMemBytes: shape.shared_bytes,
        ..Default::default()
    }
}

/// The attributes that a launch sets; most set none.
pub(crate) fn attributes(
    launch: &Launch,
    address_of: Locate<'_>,
) -> Result<Vec<CUlaunchAttribute>> {
    let Attributes {
        cluster,
        cluster_policy,
        cooperative,
        priority,
        cache,
        access_window,
        footprint: _,
    } = &launch.attributes;
    let context = || Function::of(&launch.kernel).context;
    let mut list = Vec::new();
    let mut push = |id, set: &dyn Fn(&mut CUlaunchAttributeValue)| {
        let mut attribute = CUlaunchAttribute {
            id,
            ..Default::default()
        };
        set(&mut attribute.value);
        list.push(attribute);
    };
    if let Some([x, y, z]) = *cluster {
        push(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &|value| {
            (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z);
        });
    }
    if let Some(policy) = cluster_policy {
        let policy = match policy {
            ClusterPolicy::Spread => CUclusterSchedulingPolicy::CU_CLUSTER_SCHEDULING_POLICY_SPREAD,
            ClusterPolicy::LoadBalancing => {
                CUclusterSchedulingPolicy::CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING
            }
        };
        push(
            Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_SCHEDULING_POLICY_PREFERENCE,
            &|value| value.clusterSchedulingPolicyPreference = policy,
        );
    }
    if *cooperative {
        push(Id::CU_LAUNCH_ATTRIBUTE_COOPERATIVE, &|value| {
            value.cooperative = 1
        });
    }
    if let Some(priority) = *priority {
        push(Id::CU_LAUNCH_ATTRIBUTE_PRIORITY, &|value| {
            value.priority = priority
        });
    }
    if let Some(cache) = cache {
        context()
            .driver
            .require("a cache preference", Version::CACHE_PREFERENCE)?;
        let shared_percent = match cache {
            CachePreference::Shared => 100,
            CachePreference::Equal => 50,
            CachePreference::L1 => 0,
        };
        push(
            Id::CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
            &|value| value.sharedMemCarveout = shared_percent,
        );
    }
    if let Some(window) = access_window {
        let window = policy_window(context(), window, address_of)?;
        push(Id::CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, &|value| {
            value.accessPolicyWindow = window
        });
    }
    Ok(list)
}

/// A window is a hint, so one that is too long for the device covers what it can.
fn policy_window(
    context: &Context,
    window: &AccessWindow,
    address_of: Locate<'_>,
) -> Result<CUaccessPolicyWindow> {
    let most =
        context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MAX_ACCESS_POLICY_WINDOW_SIZE)?;
    Ok(CUaccessPolicyWindow {
        base_ptr: ptr::without_provenance_mut(address_of(&window.view) as usize),
        num_bytes: window.view.bytes.min(most.into()) as usize,
        hitRatio: f32::from(window.persisting_percent) / 100.0,
        hitProp: CUaccessProperty::CU_ACCESS_PROPERTY_PERSISTING,
        missProp: CUaccessProperty::CU_ACCESS_PROPERTY_STREAMING,
    })
}
