//! Batches of memory operations, and external semaphores.

use cuweft_backend::Result;
use cuweft_ir::{Comparison, MemoryOp, SemaphoreValue, View};

use super::{Locate, Scratch};
use crate::Semaphore;
use crate::context::Context;
use crate::driver::sys::{
    CUDA_BATCH_MEM_OP_NODE_PARAMS_v2, CUDA_EXT_SEM_SIGNAL_NODE_PARAMS_v2,
    CUDA_EXT_SEM_WAIT_NODE_PARAMS_v2, CUdevice_attribute as Attribute, CUstreamBatchMemOpParams,
    CUstreamBatchMemOpType as Type, CUstreamMemoryBarrier_flags, CUstreamWaitValue_flags as Wait,
};

impl Scratch {
    pub(crate) fn memory_ops(
        &mut self,
        context: &Context,
        steps: &[MemoryOp],
        address_of: Locate<'_>,
    ) -> Result<CUDA_BATCH_MEM_OP_NODE_PARAMS_v2> {
        zeroed(&mut self.memory_ops, steps.len());
        for (step, params) in steps.iter().zip(&mut self.memory_ops) {
            memory_op(context, step, address_of, params)?;
        }
        Ok(CUDA_BATCH_MEM_OP_NODE_PARAMS_v2 {
            ctx: context.raw(),
            count: steps.len() as u32,
            paramArray: self.memory_ops.as_mut_ptr(),
            flags: 0,
        })
    }

    pub(crate) fn signals(
        &mut self,
        list: &[SemaphoreValue],
    ) -> CUDA_EXT_SEM_SIGNAL_NODE_PARAMS_v2 {
        zeroed(&mut self.signals, list.len());
        for (one, signal) in list.iter().zip(&mut self.signals) {
            signal.params.fence.value = one.value;
        }
        self.list_semaphores(list);
        CUDA_EXT_SEM_SIGNAL_NODE_PARAMS_v2 {
            extSemArray: self.semaphores.as_mut_ptr(),
            paramsArray: self.signals.as_ptr(),
            numExtSems: list.len() as u32,
        }
    }

    pub(crate) fn waits(&mut self, list: &[SemaphoreValue]) -> CUDA_EXT_SEM_WAIT_NODE_PARAMS_v2 {
        zeroed(&mut self.waits, list.len());
        for (one, wait) in list.iter().zip(&mut self.waits) {
            wait.params.fence.value = one.value;
        }
        self.list_semaphores(list);
        CUDA_EXT_SEM_WAIT_NODE_PARAMS_v2 {
            extSemArray: self.semaphores.as_mut_ptr(),
            paramsArray: self.waits.as_ptr(),
            numExtSems: list.len() as u32,
        }
    }

    fn list_semaphores(&mut self, list: &[SemaphoreValue]) {
        self.semaphores.clear();
        self.semaphores
            .extend(list.iter().map(|one| Semaphore::raw_of(&one.semaphore)));
    }
}

fn zeroed<T: Default>(list: &mut Vec<T>, len: usize) {
    list.clear();
    list.resize_with(len, T::default);
}

/// Fills in zeroed parameters. A 32-bit value is the low half of the 64-bit one, as the host is
/// little-endian wherever CUDA runs.
fn memory_op(
    context: &Context,
    step: &MemoryOp,
    address_of: Locate<'_>,
    params: &mut CUstreamBatchMemOpParams,
) -> Result<()> {
    let by_width = |word: &View, narrow, wide| match word.bytes {
        4 => Ok(narrow),
        _ => (context.require(
            "memory operations on 64-bit words",
            Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS,
        ))
        .map(|()| wide),
    };
    params.operation = match step {
        MemoryOp::Wait {
            word,
            comparison,
            value,
        } => {
            params.waitValue.address = address_of(word);
            params.waitValue.__bindgen_anon_1.value64 = *value;
            params.waitValue.flags = wait_flags(context, *comparison)?.0;
            by_width(
                word,
                Type::CU_STREAM_MEM_OP_WAIT_VALUE_32,
                Type::CU_STREAM_MEM_OP_WAIT_VALUE_64,
            )?
        }
        MemoryOp::Write { word, value } => {
            params.writeValue.address = address_of(word);
            params.writeValue.__bindgen_anon_1.value64 = *value;
            by_width(
                word,
                Type::CU_STREAM_MEM_OP_WRITE_VALUE_32,
                Type::CU_STREAM_MEM_OP_WRITE_VALUE_64,
            )?
        }
        MemoryOp::Flush => {
            context.require(
                "flushing remote writes",
                Attribute::CU_DEVICE_ATTRIBUTE_CAN_FLUSH_REMOTE_WRITES,
            )?;
            Type::CU_STREAM_MEM_OP_FLUSH_REMOTE_WRITES
        }
        MemoryOp::Barrier => {
            params.memoryBarrier.flags =
                CUstreamMemoryBarrier_flags::CU_STREAM_MEMORY_BARRIER_TYPE_SYS.0;
            Type::CU_STREAM_MEM_OP_BARRIER
        }
    };
    Ok(())
}

fn wait_flags(context: &Context, comparison: Comparison) -> Result<Wait> {
    Ok(match comparison {
        Comparison::AtLeast => Wait::CU_STREAM_WAIT_VALUE_GEQ,
        Comparison::Equal => Wait::CU_STREAM_WAIT_VALUE_EQ,
        Comparison::And => Wait::CU_STREAM_WAIT_VALUE_AND,
        Comparison::Nor => {
            context.require(
                "waiting with NOR",
                Attribute::CU_DEVICE_ATTRIBUTE_CAN_USE_STREAM_WAIT_VALUE_NOR,
            )?;
            Wait::CU_STREAM_WAIT_VALUE_NOR
        }
    })
}
