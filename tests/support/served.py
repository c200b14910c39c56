"""`serve` on loopback, in this process."""

import threading
from contextlib import contextmanager

import openai
from grpo_recipes.common.evaluation import serving


@contextmanager
def served(recipe, sampler):
    """The service, with its `url` and a `client`."""
    service, started = serving.Service(recipe, sampler.engine, sampler.chat), threading.Event()

    def announce(url):
        service.url, service.client = url, openai.OpenAI(base_url=url, api_key="none", max_retries=0, timeout=60)
        started.set()

    thread = threading.Thread(target=service.run, args=("run", "127.0.0.1", 0, announce))
    thread.start()
    try:
        assert started.wait(60)
        yield service
    finally:
        service.stop()
        thread.join()
