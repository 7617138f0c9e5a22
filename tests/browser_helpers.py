"""Browser helpers shared by the tests of several pages."""

import socket
import threading
from contextlib import contextmanager

import uvicorn
from axe_playwright_python.sync_playwright import Axe

from serving.application import create_app


@contextmanager
def start_server(model, token=""):
    config = uvicorn.Config(create_app(model, token), log_level="warning")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


def drop_files(page, files):
    data_transfer = page.evaluate_handle(
        """files => {
            const transfer = new DataTransfer();
            for (const [name, bytes] of files)
                transfer.items.add(new File([new Uint8Array(bytes)], name));
            return transfer;
        }""",
        [[name, list(data)] for name, data in files.items()],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": data_transfer})


def assert_passes_axe(page):
    # Disable animations, because text that is fading in fails the contrast check.
    page.emulate_media(reduced_motion="reduce")
    results = Axe().run(page)
    assert not results.violations_count, results.generate_report()
