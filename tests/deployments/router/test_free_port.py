import socket

from deployments.router import listener


def test_it_is_none_that_linux_hands_out_by_default():
    assert all(listener.free_port() not in range(32_768, 61_000) for _ in range(20))


def test_a_port_in_use_is_passed_over(monkeypatch):
    free = listener.free_port()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr(listener, "_UNASSIGNED_PORTS", [taken.getsockname()[1]] * 99 + [free])
        assert listener.free_port() == free
