"""What a worker process receives: its messages and its environment."""

from dataclasses import replace

from sigmaserve.executor.process import get_child_environment
from sigmaserve.protocol import HEADER, MAX_INTERNED_TABLES, AddRequest, InputEncoder, decode_message
from tests.service.test_inputs import process_body

REQUEST = process_body({"sampler": "dpmpp_3m_sde"}).engine_request


def send_table(encoder, table):
    """Return the size of the message, and the table that a worker decodes from it."""
    message = encoder.encode_message(AddRequest(replace(REQUEST, table=table), [0]))
    return len(message), decode_message(message[HEADER.size :]).request.table


def test_table_is_sent_once_for_each_connection():
    table = REQUEST.table._replace(corrections=(bytes(50_000),))
    for encoder in (InputEncoder(), InputEncoder()):
        (first_size, first), (second_size, second) = (send_table(encoder, table) for _ in range(2))
        assert first_size > 50_000
        assert second_size < 1000
        assert repr(first) == repr(table)
        assert second is first


def test_tables_stay_correct_after_their_indices_are_reused():
    encoder = InputEncoder()
    for index in range(3 * MAX_INTERNED_TABLES):
        for table in (REQUEST.table._replace(initial_churn=index + 1), REQUEST.table):
            assert send_table(encoder, table)[1] == table


def test_child_processes_inherit_no_credentials(monkeypatch):
    for name in ("SIGMASERVE_API_KEY", "SIGMASERVE_JOB_STORE", "PGPASSWORD"):
        monkeypatch.setenv(name, "secret-value")
    assert "secret-value" not in get_child_environment().values()
