"""The CPU runner, which compiles the network with OpenVINO."""

import logging
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import openvino as ov

from sigmaserve.config import Precision
from sigmaserve.protocol import BatchProfile
from sigmaserve.runners import base
from sigmaserve.runners.base import Batch, Device, StepRunner, build_profile, get_powers_of_two, is_out_of_memory
from sigmaserve.runners.controlnet import ControlNetLoader, PrepareFunction
from sigmaserve.runners.lora import LoraLoader
from sigmaserve.runners.openvino.compiled import BucketedNetwork, CompiledNetwork
from sigmaserve.runners.openvino.controlnet import OpenVinoControlNetLoader
from sigmaserve.runners.openvino.conversion import InputsFactory, free_weights, get_input_names, load_denoiser_graph
from sigmaserve.runners.openvino.lora import GeneralNetwork, OpenVinoLoraLoader, OpenVinoLoraSteps
from sigmaserve.runners.openvino.module import CompileOptions, OpenVinoModule, reshape_graph
from sigmaserve.runners.openvino.passes import dynamic_winograd, lora
from sigmaserve.runners.openvino.passes.rewrite import WinogradRewriter
from sigmaserve.runners.openvino.passes.step_cache import build_plain_graph
from sigmaserve.runners.openvino.step_cache import CompileModule, InputFactory, StepCacheCompiler
from sigmaserve.runners.torch_runner import TorchRunner
from sigmaserve_models.loader.memory_estimate import LARGE_NETWORK_BYTES, MAX_STATIC_COMPILE_BYTES
from sigmaserve_models.model import Model, NetworkInputs
from sigmaserve_models.sampling.step import Network
from sigmaserve_models.utils.errors import get_first_line

log = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 16
# On a CPU, batching amortizes per-call overhead, which is negligible in a step of this duration. Comparing the
# buckets' times per row would be unreliable: they differ by less than the timing noise of a loaded machine.
_SATURATED_STEP_SECONDS = 0.05
# A Winograd graph has many short operations, so it is faster as two concurrent streams on half the cores each.
_MULTI_STREAM_BATCH_SIZE = 4


class OpenVinoRunner:
    """Compiles a network for each shape and batch size. Falls back to `TorchRunner` if the conversion fails."""

    def __init__(
        self,
        model: Model,
        precision: Precision,
        thread_count: int | None,
        cache_dir: Path,
        *,
        has_request_loras: bool = False,
        has_controlnets: bool = False,
    ) -> None:
        self.name = "openvino"
        self.device = Device()
        self.precision = precision
        self._model = model
        self._weight_bytes = sum(weight.nbytes for weight in model.network.parameters())
        # A prefill calls the network with other shapes than a step.
        self._has_static_shapes = self._weight_bytes <= LARGE_NETWORK_BYTES and not model.has_prefill
        self._has_static_native_shape = self._weight_bytes <= MAX_STATIC_COMPILE_BYTES and not model.has_prefill
        self._options = CompileOptions(precision, thread_count)
        self._cache_dir = cache_dir
        self._denoiser: OpenVinoModule
        self._step_cache: StepCacheCompiler
        # Has inputs for ControlNet residuals. Other requests keep the plain graph, and so their pixels.
        self._residual_denoiser: OpenVinoModule | None = None
        self._fallback: TorchRunner | None = None
        self._has_request_loras = has_request_loras and model.fingerprint is not None
        self._loras: OpenVinoLoraLoader | None = None
        self._compile_executor = ThreadPoolExecutor(1, "compile")
        self._has_controlnets = has_controlnets and model.info.accepts_controlnets
        self._controlnets: OpenVinoControlNetLoader | None = None
        self._dynamic_general_networks: dict[OpenVinoModule, GeneralNetwork] = {}

    @property
    def controlnet_loader(self) -> ControlNetLoader | None:
        return self._fallback.controlnet_loader if self._fallback else self._controlnets

    @property
    def lora_loader(self) -> LoraLoader | None:
        return self._fallback.lora_loader if self._fallback else self._loras

    def get_batch_size_limit(self, shape: tuple[int, ...]) -> int:
        return _MAX_BATCH_SIZE

    def warm_up(self, batch: Batch) -> StepRunner:
        """Convert, compile and profile the network. On success this frees the torch weights."""
        try:
            graph = load_denoiser_graph(self._model, self._cache_dir)
            if self._model.info.accepts_step_cache:
                self._step_cache = StepCacheCompiler(self._model, graph, partial(self._create_module, batch))
                graph = build_plain_graph(graph)
            self._denoiser = self._create_module(batch, graph)
            if self._has_controlnets:
                graph = load_denoiser_graph(self._model, self._cache_dir, has_residuals=True)
                self._residual_denoiser = self._create_module(batch, graph)
                create_compiler = partial(self._create_controlnet_compiler, batch)
                self._controlnets = OpenVinoControlNetLoader(batch, self._cache_dir, create_compiler)
            if self._weight_bytes > LARGE_NETWORK_BYTES:
                free_weights(self._model.network)  # Both copies may not fit in memory.
            single_row, larger_buckets = self._compile_buckets(batch.make_example_inputs)
        except Exception as error:
            if is_out_of_memory(error) or any(weight.is_meta for weight in self._model.network.parameters()):
                raise
            log.warning("OpenVINO cannot convert this network, so it runs in torch: %s", get_first_line(error))
            self.name = TorchRunner.name
            self._fallback = TorchRunner(
                self._model, self.device, self.precision, deterministic=True, has_request_loras=self._has_request_loras
            )
            return self._fallback.warm_up(batch)
        free_weights(self._model.network)

        network = BucketedNetwork(single_row)
        step_seconds = {1: base.measure_seconds(partial(network, **batch.make_example_inputs(1)))}
        for batch_size, compiled in larger_buckets:
            inputs = batch.make_example_inputs(batch_size)
            if not network.add_bucket(compiled, inputs):
                break
            step_seconds[batch_size] = base.measure_seconds(partial(network, **inputs))
            if step_seconds[batch_size] > _SATURATED_STEP_SECONDS:
                break
        profile = replace(build_profile(step_seconds), max_batch_size=max(2, *step_seconds))
        return StepRunner(batch, network, profile, lora_steps=self._warm_up_loras(batch, network, profile))

    def warm_up_shape(self, batch: Batch, profile: BatchProfile) -> StepRunner:
        return self.prepare(batch, profile).result()

    def prepare(self, batch: Batch, profile: BatchProfile) -> Future[StepRunner]:
        if self._fallback:
            return self._fallback.prepare(batch, profile)
        module = self._residual_denoiser if self._residual_denoiser and batch.has_residuals else self._denoiser

        compile_shape = partial(self._compile_shape, profile=profile)

        def compile_network(compile_module: CompileModule, make_inputs: InputFactory) -> Network:
            if batch.has_step_cache:
                return self._step_cache.compile_network(compile_module, module, make_inputs)
            return compile_module(module, make_inputs)

        @cache  # A graph for LoRAs is compiled only if a request with this shape needs it.
        def get_lora_network(is_packed: bool) -> Future[Any]:
            if is_packed:
                return self._compile_executor.submit(compile_network, compile_shape, self._get_packed_inputs(batch))
            return self._compile_executor.submit(compile_network, self._compile_general, batch.make_example_inputs)

        def build_step_runner() -> StepRunner:
            network = compile_network(compile_shape, batch.make_example_inputs)
            lora_steps = OpenVinoLoraSteps(batch, network, get_lora_network) if self._loras else None
            return StepRunner(batch, network, profile, lora_steps=lora_steps)

        return self._compile_executor.submit(build_step_runner)

    def _create_module(self, native_batch: Batch, graph: ov.Model) -> OpenVinoModule:
        native_inputs = native_batch.make_example_inputs(1) if self._has_static_native_shape else None
        if not self._options.supports_winograd:
            return OpenVinoModule(graph, self._options, native_inputs)
        # F(4×4, 3×3) amplifies rounding errors, as does guidance, so in bf16 it is limited to unguided pixel models.
        if self.precision != "fp32" and (self._model.info.is_latent or self._model.info.guidance_mode != "none"):
            rewrite = partial(dynamic_winograd.rewrite_convolutions, native_shape=(1, *native_batch.shape))
            return OpenVinoModule(graph, self._options, native_inputs, dynamic_pass=rewrite)
        budget_bytes = max(LARGE_NETWORK_BYTES, self._weight_bytes // 6)
        rewriter = WinogradRewriter(budget_bytes, use_half=self.precision != "fp32")
        return OpenVinoModule(graph, self._options, native_inputs, rewriter)

    def _create_controlnet_compiler(self, native_batch: Batch, graph: ov.Model) -> PrepareFunction:
        module = self._create_module(native_batch, graph)

        def compile_single_row(make_inputs: InputsFactory) -> Network:
            return BucketedNetwork(module.get_network(make_inputs()))

        return lambda make_inputs: self._compile_executor.submit(compile_single_row, make_inputs)

    def _warm_up_loras(self, batch: Batch, plain: BucketedNetwork, profile: BatchProfile) -> OpenVinoLoraSteps | None:
        if not self._has_request_loras:
            return None
        self._loras = OpenVinoLoraLoader(self._model, self._denoiser.graph, has_packed_graph=self._has_static_shapes)
        general = self._compile_general(self._denoiser, batch.make_example_inputs, is_native=True)
        # A graph with dynamic shapes allocates memory and packs weights in its first call.
        general([self._loras.create_general_adapter({})], **batch.make_example_inputs(1))
        networks: dict[bool, Any] = {False: general}
        if self._loras.packed_shapes:
            networks[True] = self._compile_shape(self._denoiser, self._get_packed_inputs(batch), profile)
        futures = {is_packed: base.make_done_future(network) for is_packed, network in networks.items()}
        return OpenVinoLoraSteps(batch, plain, futures.__getitem__)

    def _get_packed_inputs(self, batch: Batch) -> InputFactory:
        loras = self._loras
        assert loras
        return lambda batch_size: loras.add_example_factors(batch.make_example_inputs(batch_size))

    def _compile_buckets(
        self, make_inputs: InputFactory
    ) -> tuple[CompiledNetwork, Iterable[tuple[int, CompiledNetwork]]]:
        """Return the network for one row, and the candidate larger buckets in ascending order of batch size."""
        module, inputs = self._denoiser, make_inputs(1)
        if not self._has_static_shapes:
            return module.get_network(inputs), []
        if _has_winograd(module, inputs):
            arguments = make_inputs(_MULTI_STREAM_BATCH_SIZE), self._options.max_stream_count
            multi_stream = self._compile_executor.submit(module.compile_static, *arguments)
            return module.compile_static(inputs), [(_MULTI_STREAM_BATCH_SIZE, multi_stream.result())]
        sizes = get_powers_of_two(_MAX_BATCH_SIZE)[1:]
        return module.compile_static(inputs), ((size, module.compile_static(make_inputs(size))) for size in sizes)

    def _compile_shape(
        self, module: OpenVinoModule, make_inputs: InputFactory, profile: BatchProfile
    ) -> BucketedNetwork:
        """Compile one row. Larger buckets follow once they are in steady use."""
        if not self._has_static_shapes:
            return BucketedNetwork(module.get_network(make_inputs(1)))
        network = BucketedNetwork(self._compile_static(module, make_inputs(1)))
        batch_sizes = get_powers_of_two(profile.max_batch_size)[1:]
        network.defer_buckets(batch_sizes, partial(self._compile_in_background, module))
        return network

    def _compile_general(
        self, module: OpenVinoModule, make_inputs: InputFactory, is_native: bool = False
    ) -> GeneralNetwork:
        """Like the plain graph, a large network's is static only at the native shapes, and a huge one's never."""
        if self._has_static_native_shape if is_native else self._has_static_shapes:
            return self._build_general_network(module, make_inputs(1))
        if module not in self._dynamic_general_networks:
            self._dynamic_general_networks[module] = self._build_general_network(module, None)
        return self._dynamic_general_networks[module]

    def _build_general_network(self, module: OpenVinoModule, static_inputs: NetworkInputs | None) -> GeneralNetwork:
        assert self._loras
        graph = reshape_graph(module.graph, static_inputs) if static_inputs else module.graph.clone()
        rewriter = module.rewriter if static_inputs else None
        lora.add_general_branches(graph, self._loras.shapes, is_channels_last=rewriter is not None)
        if rewriter:
            rewriter.rewrite(graph)
        lora.make_ranks_dynamic(graph)
        stream_count = self._options.max_stream_count if self._has_static_shapes else 1
        return GeneralNetwork(module.compile_graph(graph, stream_count), get_input_names(module.graph), stream_count)

    def _compile_in_background(self, module: OpenVinoModule, inputs: NetworkInputs) -> Future[CompiledNetwork]:
        def compile_bucket() -> CompiledNetwork:
            # Without the rewritten GroupNorm, fewer threads for each stream would change the rounding.
            is_multi_stream = len(inputs["x"]) >= _MULTI_STREAM_BATCH_SIZE and _has_winograd(module, inputs)
            return self._compile_static(module, inputs, self._options.max_stream_count if is_multi_stream else 1)

        return self._compile_executor.submit(compile_bucket)

    def _compile_static(self, module: OpenVinoModule, inputs: NetworkInputs, stream_count: int = 1) -> CompiledNetwork:
        if self._loras and lora.PACKED_INPUT in inputs:
            add_branches = partial(lora.add_packed_branches, shapes=self._loras.packed_shapes)
            return module.compile_static(inputs, stream_count, add_branches)
        return module.compile_static(inputs, stream_count)


def _has_winograd(module: OpenVinoModule, inputs: NetworkInputs) -> bool:
    return bool(module.rewriter and module.rewriter.is_applicable(reshape_graph(module.graph, inputs)))
