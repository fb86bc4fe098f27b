"""The job store's schema, and its connections to SQLite or PostgreSQL."""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, Table, Text

from sigmaserve.config import JobConfig
from sigmaserve.errors import JobStoreError

SCHEMA_VERSION = 1

_metadata = sql.MetaData()
schema = Table("sigmaserve_schema", _metadata, Column("version", Integer, primary_key=True, autoincrement=False))
jobs = Table(
    "sigmaserve_jobs",
    _metadata,
    Column("id", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("image_count", Integer, nullable=False),
    Column("byte_count", BigInteger, nullable=False),  # Until the job ends, an upper bound.
    Column("progress", Integer, nullable=False, default=0),
    Column("crash_count", Integer, nullable=False, default=0),
    Column("rejection_count", Integer, nullable=False, default=0),
    Column("available_at", Double, nullable=False, default=0),  # No replica claims the job earlier.
    Column("lease", Text),  # A token that is unique to one claim. Only its holder can renew or finish the job.
    Column("lease_expires_at", Double),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("completed_at", Double, index=True),
    Column("request", sql.JSON, nullable=False),
    Column("result", sql.JSON, nullable=False, default={}),
    Index("sigmaserve_jobs_queue", "status", "tenant", "id"),
    Index("sigmaserve_jobs_listing", "tenant", "id"),
)
chunks = Table(
    "sigmaserve_chunks",
    _metadata,
    Column("job_id", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("chunk_index", Integer, primary_key=True),
    Column("data", LargeBinary, nullable=False),
)
# The totals of each tenant's jobs, so that admission takes constant time.
usage = Table(
    "sigmaserve_usage",
    _metadata,
    Column("tenant", Text, primary_key=True),
    Column("pending_images", BigInteger, nullable=False),
    Column("byte_count", BigInteger, nullable=False),
)

_SQLITE_SETUP = (
    "PRAGMA auto_vacuum = FULL",  # A sweep shrinks the file.
    "PRAGMA journal_mode = WAL",
    "PRAGMA journal_size_limit = 16777216",
    "PRAGMA synchronous = FULL",  # An acknowledged job survives a power failure.
    "PRAGMA secure_delete = ON",
)
# A frozen replica must not hold its row locks for ever.
_POSTGRESQL_SETUP = ("SET idle_in_transaction_session_timeout = '10s'", "SET statement_timeout = '20s'")
_POSTGRESQL_TIMEOUTS = {"connect_timeout": "5", "tcp_user_timeout": "20000", "keepalives_idle": "10"}
_SCHEMA_LOCK_ID = 0x5167_4A6F_6273


class Database:
    """Every method blocks, and raises `JobStoreError` if the database fails."""

    def __init__(self, config: JobConfig, connection_count: int) -> None:
        self._resources = contextlib.ExitStack()
        self._write_lock: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()
        self.now: sql.ColumnElement[float]  # Replicas use the database's clock, since theirs may differ.
        try:
            with _convert_errors():
                if path := config.sqlite_path:
                    self._resources.enter_context(_lock_file(path))
                    self._write_lock = threading.Lock()  # SQLite's own lock is polled, with sleeps.
                    self.now = (sql.func.julianday("now", type_=Double) - 2440587.5) * 86400
                    url, setup = sql.URL.create("sqlite", database=str(path)), list(_SQLITE_SETUP)
                else:
                    self.now = sql.cast(sql.extract("epoch", sql.func.statement_timestamp()), Double)
                    url, setup = sql.make_url(config.store).set(drivername="postgresql+psycopg"), [*_POSTGRESQL_SETUP]
                    url = url.set(query=_POSTGRESQL_TIMEOUTS | dict(url.query))
                self._engine = _create_engine(url, setup, connection_count)
            self._resources.callback(self._engine.dispose)
            self._create_schema()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._resources.close()

    def read(self, query: sql.Select[*tuple[Any, ...]]) -> list[sql.Row[*tuple[Any, ...]]]:
        with _convert_errors(), self._engine.connect() as connection:
            return list(connection.execute(query))

    @contextlib.contextmanager
    def begin(self) -> Iterator[sql.Connection]:
        """Yield a connection for one transaction, which commits unless the block raises."""
        with _convert_errors(), self._write_lock, self._engine.begin() as connection:
            yield connection

    def _create_schema(self) -> None:
        with self.begin() as connection:
            if connection.dialect.name == "postgresql":  # Replicas start together.
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))
            schema.create(connection, checkfirst=True)
            version = connection.scalar(sql.select(schema.c.version))
            if version is None:
                connection.execute(schema.insert().values(version=SCHEMA_VERSION))
                _metadata.create_all(connection)
            elif version != SCHEMA_VERSION:
                message = f"The job store has schema version {version}, and this server reads only {SCHEMA_VERSION}."
                raise JobStoreError("job_store_incompatible", f"{message} Upgrade it, or set another --job-store.")


def _create_engine(url: sql.URL, setup_statements: list[str], connection_count: int) -> sql.Engine:
    # The ping replaces the connections that a database restart broke. The parameters hold prompts.
    is_remote = url.get_backend_name() != "sqlite"
    engine = sql.create_engine(url, pool_size=connection_count, pool_pre_ping=is_remote, hide_parameters=True)

    @sql.event.listens_for(engine, "connect")
    def set_up_connection(connection: Any, record: object) -> None:
        for statement in setup_statements:
            connection.execute(statement)
        connection.commit()

    return engine


@contextlib.contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    """Create the database file for its owner alone, and hold it. SQLite gives its journals the same mode."""
    path = path.resolve()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Closing a descriptor of the database itself would release SQLite's POSIX locks, so the lock has its own file.
    with open(f"{path}.lock", "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = "Another server holds this SQLite job store. Give each its own --job-store, or use PostgreSQL."
            raise JobStoreError("job_store_locked", message) from None
        path.touch(mode=0o600)
        yield


@contextlib.contextmanager
def _convert_errors() -> Iterator[None]:
    try:
        yield
    except (sql.exc.DBAPIError, OSError) as error:
        # Only the first line, since PostgreSQL's details quote rows.
        raise JobStoreError(cause=str(getattr(error, "orig", error)).partition("\n")[0]) from None
