"""The BLAS thread limit across overlapping contexts."""

from threadpoolctl import threadpool_limits

from catalog.runtime import blas


def get_thread_counts():
    return {
        library["num_threads"] for library in blas._get_controller().select(user_api="blas").info()
    }


def test_thread_count_is_restored_after_last_context_exits():
    with threadpool_limits(2, "blas"):
        initial_counts = get_thread_counts()
        first, second = blas.limit_blas_threads(), blas.limit_blas_threads()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert get_thread_counts() == {1}
        second.__exit__(None, None, None)
        assert get_thread_counts() == initial_counts
