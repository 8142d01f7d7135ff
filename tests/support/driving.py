"""For any engine in a test, on the GPU or without one."""

from gdn_patch.server.vllm import pages


def mtp(drafts=3, **more):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts, **more}}


def worker_of(driver):
    return driver.engine.engine_core.engine_core.model_executor.driver_worker


def runner_of(driver):
    return worker_of(driver).model_runner


def leave_room(spare_bytes):
    """In a page, beside the state. With little, the rings lie beside the cache."""
    stocks = pages.stocks_block

    def block(layer, config):
        page_bytes = pages._page_of(layer, False).size + spare_bytes
        return stocks(layer, config)._replace(page_bytes=page_bytes)

    pages.stocks_block = block
