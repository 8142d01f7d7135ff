"""For any engine in a test, on the GPU or without one."""


def mtp(drafts=3, **more):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": drafts, **more}}


def worker_of(driver):
    return driver.engine.engine_core.engine_core.model_executor.driver_worker


def runner_of(driver):
    return worker_of(driver).model_runner
