"""Lets a frontend that has fallen behind the engine catch up, also with over 128 requests.

vLLM merges a request's waiting tokens into one piece of its stream. But after every 128 outputs it
lets the streams send, so in larger batches nothing merges, and the backlog grows without end.
"""

import os
from typing import Any

from ...hosts import vllm
from .. import rebind
from ..rebind import Function
from ..seam import Loaded
from .layer import is_gdn_model


def attach(frontend: Loaded) -> None:
    variables = frontend.namespace["envs"]

    def wrap(stock: Function) -> Function:
        def start(engine: Any) -> None:
            config = engine.vllm_config
            if (
                engine.output_handler is not None
                or vllm.OUTPUTS_AT_ONCE in os.environ
                or not is_gdn_model(config)
            ):
                return stock(engine)
            most = max(
                getattr(variables, vllm.OUTPUTS_AT_ONCE), config.scheduler_config.max_num_seqs
            )
            vars(variables)[vllm.OUTPUTS_AT_ONCE] = most  # the handler reads it once, as it starts
            try:
                return stock(engine)
            finally:
                del vars(variables)[vllm.OUTPUTS_AT_ONCE]

        return start

    owner = rebind.class_with(frontend.namespace, vllm.OUTPUT_HANDLER)
    rebind.method(frontend.namespace, owner, vllm.OUTPUT_HANDLER, wrap)
