"""A small GPT under Megatron-Core. Without a GPU, the few calls that need one get stand-ins."""

import contextlib
import functools
import warnings

import torch

from tests.distributed.stacks.flat_jobs import FlatJob

with warnings.catch_warnings(action="ignore"):  # Of the missing Apex and Transformer Engine.
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.distributed import (
        DistributedDataParallel,
        DistributedDataParallelConfig,
        finalize_model_grads,
    )
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.pipeline_parallel import get_forward_backward_func
    from megatron.core.transformer.module import Float16Module
    from megatron.core.transformer.transformer_config import TransformerConfig

VOCABULARY, LENGTH, BATCH = 32, 8, 8


class CudaAsCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if keywords.get("device") == "cuda":
            keywords["device"] = "cpu"
        if function is torch.Tensor.cuda:
            return arguments[0]
        result = function(*arguments, **keywords)
        is_type_name = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if is_type_name else result


@functools.cache
def stand_in_for_cuda():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream, torch.cuda.synchronize = torch.cpu.current_stream, torch.cpu.synchronize
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    CudaAsCpu().__enter__()


class Job(FlatJob):
    def __init__(
        self,
        protect=True,
        slices=1,
        stages=1,
        loops=None,
        dtype=None,
        passes=1,
        sharded=False,
        overlap=False,
        lr=1e-3,
        betas=(0.9, 0.999),
        **keywords,
    ):
        super().__init__()
        if not parallel_state.model_parallel_is_initialized():
            parallel_state.initialize_model_parallel(slices, stages, loops)
        if self.device.type == "cpu":
            stand_in_for_cuda()
        else:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        torch.manual_seed(0)
        self.worker, self.passes = parallel_state.get_data_parallel_rank(), passes
        types = {
            "params_dtype": dtype or torch.float32,
            "bf16": dtype == torch.bfloat16,
            "fp16": dtype == torch.float16,
        }
        config = TransformerConfig(
            num_layers=stages * (loops or 1),
            hidden_size=16,
            num_attention_heads=2,
            hidden_dropout=0,
            attention_dropout=0,
            use_cpu_initialization=True,
            tensor_model_parallel_size=slices,
            pipeline_model_parallel_size=stages,
            virtual_pipeline_model_parallel_size=loops,
            pipeline_dtype=types["params_dtype"],
            **types,
        )
        wrapping = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=overlap,
            use_distributed_optimizer=sharded,
            bucket_size=1000,
        )
        self.chunks = [
            DistributedDataParallel(config, wrapping, self._chunk(config, at))
            for at in (range(loops) if loops else [None])
        ]
        self.model = torch.nn.ModuleList(self.chunks)
        settings = OptimizerConfig(
            lr=lr,
            adam_beta1=betas[0],
            adam_beta2=betas[1],
            weight_decay=0,
            use_distributed_optimizer=sharded,
            initial_loss_scale=2**22,
            hysteresis=1,
            **types,
        )
        self.optimizer = get_megatron_optimizer(settings, self.chunks)
        config.finalize_model_grads_func, config.grad_scale_func = (
            finalize_model_grads,
            self.optimizer.scale_loss,
        )
        if overlap:
            config.no_sync_func = [each.no_sync for each in self.chunks] if loops else self.chunks[0].no_sync
        self.config = config
        if protect:
            self.protect(self.chunks, self.optimizer, **keywords)

    def _chunk(self, config, at):
        model = GPTModel(
            config,
            get_gpt_layer_local_spec(),
            VOCABULARY,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(at is None, at),
            post_process=parallel_state.is_pipeline_last_stage(at is None, at),
            share_embeddings_and_output_weights=True,
            vp_stage=at,
        ).to(self.device)
        return model if config.params_dtype == torch.float32 else Float16Module(config, model)

    def backward(self, step, factor=1):
        """The `factor` goes on the gradient of this rank's own output."""

        def batches():
            generator = torch.Generator().manual_seed(100 * step + self.worker)
            while True:
                yield (
                    torch.randint(VOCABULARY, (BATCH, 1), generator=generator) + torch.arange(LENGTH + 1)
                ).to(self.device) % VOCABULARY

        def forward(source, model):
            tokens, places = next(source), torch.arange(LENGTH, device=self.device).expand(BATCH, -1)
            mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device=self.device).triu(1)
            output = model(tokens[:, :-1], places, mask, labels=tokens[:, 1:].contiguous())
            output.register_hook(lambda gradient: gradient * factor)
            return output, lambda losses: (losses.float().mean(), {})

        for each in self.chunks:
            each.zero_grad_buffer()
        self.optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[batches() for _ in self.chunks],
            model=self.chunks,
            num_microbatches=self.passes,
            seq_length=LENGTH,
            micro_batch_size=BATCH,
        )

    def backward_around_the_guard(self):
        self.config.finalize_model_grads_func = None
        self.backward(0)

    def step(self):
        self.optimizer.step()

    def scale(self):
        return float(self.optimizer.get_loss_scale())

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        dist_checkpointing.save({"guard": self.guard.state_dict()}, str(folder))

    def load(self, folder):
        self.guard.load_state_dict(dist_checkpointing.load({}, str(folder))["guard"])
