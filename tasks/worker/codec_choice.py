"""Decides which codecs run on the device and which on the CPU, and divides the memory to suit."""

import math
from typing import NamedTuple

from tilewright.storage.arrays.layout import Layout
from tilewright.tasks.chunkio.decoding import CpuDecoder, Decoder
from tilewright.tasks.chunkio.device_codecs import DeviceCodecs, lane_factor, least_chunks_at_once
from tilewright.tasks.chunkio.encoding import Encoder, host_encoder
from tilewright.tasks.compute.device import Device
from tilewright.tasks.compute.job import Stage
from tilewright.tasks.worker.budget import MAX_ENCODE_SHARE, Budget, divide_memory
from tilewright.tasks.worker.messages import Begin

_CPU_LOAD_LANES = 2  # They share one pool of threads, which one reading and one decoding keep busy.


class CodecChoice(NamedTuple):
    """A budget, and the device's codecs that it has room for. None stands for the CPU's."""

    budget: Budget
    decoders: dict[str, Decoder | None]  # By input.
    encoder: Encoder | None


def choose_codecs(begin: Begin, stage: Stage, device: Device, codecs: DeviceCodecs | None, memory: int) -> CodecChoice:
    """Takes each of the device's `codecs`, unless it would not fit in `memory` or would be slower than the CPU's."""
    sources = stage.input_arrays
    decoders = {name: codecs.decoder(source.layout) if codecs else None for name, source in sources.items()}
    encoder = codecs.encoder(stage.target.layout) if codecs and not stage.makes_tables else None
    if encoder and encoder.cost(1) > MAX_ENCODE_SHARE * memory:
        encoder = None

    def budget_with(decoders: dict[str, Decoder | None]) -> Budget:
        decode_costs = {name: (decoders[name] or CpuDecoder(device, source)).cost for name, source in sources.items()}
        encode_cost = (encoder or host_encoder(device, stage.target)).cost
        return divide_memory(
            stage,
            begin.tiling,
            device,
            memory,
            _load_lanes(stage, device, decoders),
            decode_costs,
            encode_cost,
            remote_output=begin.staging.store.remote,
            cpu_decodes=not any(decoders.values()),
        )

    budget = budget_with(decoders)

    def is_of_use(decoder: Decoder, layout: Layout) -> bool:
        if decoder.cost(1) > budget.decoder_bytes:
            return False
        total = math.prod(layout.chunk_grid)
        is_quick = budget.load_lanes * budget.load_batch >= min(least_chunks_at_once(layout, device.threads), total)
        return is_quick or begin.codec_device == "gpu"

    kept = {name: each if each and is_of_use(each, sources[name].layout) else None for name, each in decoders.items()}
    return CodecChoice(budget if kept == decoders else budget_with(kept), kept, encoder)


def _load_lanes(stage: Stage, device: Device, decoders: dict[str, Decoder | None]) -> int:
    """How many lanes should read and decode with these decoders."""
    sources = stage.input_arrays
    if factors := [lane_factor(source.layout) for name, source in sources.items() if decoders[name]]:
        return device.load_lanes * max(factors)
    if any(source.store.remote for source in sources.values()):  # Lanes then mostly wait for their requests.
        return device.load_lanes
    return min(device.load_lanes, _CPU_LOAD_LANES)
