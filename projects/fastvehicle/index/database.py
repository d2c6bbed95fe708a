"""Transactions on an index's SQLite file, from any thread or process.

The file is in WAL mode, so a reader keeps a consistent snapshot and never waits for a writer.
"""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from sqlite3 import Connection

from fastvehicle.utils.errors import UserError
from fastvehicle.utils.parallel import ReadWriteLock

# A connection, with the inodes that the database and its write-ahead log had when it was opened.
_PooledConnection = tuple[Connection, list[int]]
_PRAGMAS = (
    "trusted_schema = OFF",
    "synchronous = FULL",
    "secure_delete = FAST",
    f"journal_size_limit = {1 << 23}",
)
# Transactions hold the read lock, and a fork holds the write lock.
_FORK_LOCK = ReadWriteLock()
_DATABASES: "weakref.WeakValueDictionary[Path, Database]" = weakref.WeakValueDictionary()


class StaleSnapshotError(Exception):
    """A writer has invalidated a reader's snapshot. `Database.read` retries the transaction."""


class Database:
    """An SQLite file with a connection pool."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._write_lock = threading.Lock()
        self._pool: list[_PooledConnection] = []
        weakref.finalize(self, _close_connections, self._pool)

    @classmethod
    def from_path(cls, path: Path) -> "Database":
        """Return this process's single instance for the absolute `path`."""
        with _FORK_LOCK.read_lock():
            return _DATABASES.setdefault(path, cls(path))

    def read[T](self, reader: Callable[[Connection], T]) -> T:
        """Call `reader` in a transaction, and return its result."""
        while True:
            try:
                with self._guard_access(), self._open_transaction(is_write=False) as db:
                    return reader(db)
            except StaleSnapshotError:
                continue

    @contextmanager
    def begin_write(self) -> Iterator[Connection]:
        """Acquire the write lock and begin a transaction, which is durable when the block exits."""
        with self._guard_access(), self._write_lock, self._open_transaction(is_write=True) as db:
            yield db
            _execute_with_retry(db, "COMMIT")

    @contextmanager
    def _guard_access(self) -> Iterator[None]:
        """Block forks, and convert SQLite and OS errors to UserError."""
        try:
            with _FORK_LOCK.read_lock():
                yield
        except (sqlite3.DatabaseError, OSError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot use {self.path}: {cause}.") from None

    @contextmanager
    def _open_transaction(self, is_write: bool) -> Iterator[Connection]:
        """Yield a connection in a transaction, and roll back anything that was not committed."""
        if is_write and not self.path.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._connect("mode=rwc").close()
        initial_stat = self.path.stat()
        try:
            db, inodes = self._begin_pooled_transaction(is_write)
        except sqlite3.OperationalError:
            if is_write:
                raise
            with self._open_lockless_transaction(initial_stat) as db:
                yield db
            return
        try:
            yield db
        finally:
            db.rollback()
            self._pool.append((db, inodes))

    def _read_inodes(self) -> list[int]:
        inodes = []
        for suffix in ("", "-wal"):
            with suppress(FileNotFoundError):
                inodes.append(os.stat(f"{self.path}{suffix}").st_ino)
        return inodes

    def _acquire_connection(self) -> _PooledConnection:
        """Return a pooled connection whose files still exist, or a new one with no inodes yet.

        The files change if the index is rebuilt, or if this process lost its locks by reading the
        database outside SQLite and another process then removed the write-ahead log.
        """
        with suppress(
            IndexError
        ):  # The pool is empty. Testing first would race with other threads.
            while True:
                db, inodes = self._pool.pop()
                if inodes == self._read_inodes():
                    return db, inodes
                db.close()
        return self._connect("mode=rw"), []

    def _begin_pooled_transaction(self, is_write: bool) -> _PooledConnection:
        db, inodes = self._acquire_connection()
        try:
            if is_write and _execute_with_retry(db, "PRAGMA journal_mode").fetchone() != ("wal",):
                _execute_with_retry(db, "PRAGMA auto_vacuum = FULL")
                _execute_with_retry(db, "PRAGMA journal_mode = WAL")
            _execute_with_retry(db, "BEGIN IMMEDIATE" if is_write else "BEGIN")
            _execute_with_retry(db, "PRAGMA schema_version")  # The first read takes the lock.
        except BaseException:
            db.close()
            raise
        return db, inodes or self._read_inodes()

    @contextmanager
    def _open_lockless_transaction(self, initial_stat: os.stat_result) -> Iterator[Connection]:
        """Read in a read-only directory, where SQLite cannot create its lock files."""
        journals = (Path(f"{self.path}-{suffix}") for suffix in ("wal", "journal"))
        has_journal = any(journal.exists() and journal.stat().st_size for journal in journals)
        with closing(self._connect("mode=ro" if has_journal else "immutable=1")) as db:
            try:
                _execute_with_retry(db, "BEGIN")
                yield db
            finally:
                if self.path.stat().st_mtime_ns != initial_stat.st_mtime_ns:
                    raise StaleSnapshotError

    def _connect(self, uri_parameters: str) -> Connection:
        uri = f"{self.path.as_uri()}?{uri_parameters}"
        db = sqlite3.connect(
            uri, timeout=0.01, isolation_level=None, check_same_thread=False, uri=True
        )
        for pragma in _PRAGMAS:
            _execute_with_retry(db, f"PRAGMA {pragma}")
        return db


def _execute_with_retry(db: Connection, statement: str) -> sqlite3.Cursor:
    """Execute `statement`, retrying every 1 ms without a timeout while the database is locked.

    Polling keeps SIGINT responsive.
    """
    while True:
        try:
            return db.execute(statement)
        except sqlite3.OperationalError as error:
            primary_code = error.sqlite_errorcode & 0xFF
            if primary_code != sqlite3.SQLITE_BUSY:
                raise
            time.sleep(0.001)


def _close_connections(pool: list[_PooledConnection]) -> None:
    while pool:
        db, _ = pool.pop()
        db.close()


def _close_pools_before_fork() -> None:
    """Close idle connections: a child would inherit SQLite's lock state, but not the file locks."""
    for database in _DATABASES.values():
        _close_connections(database._pool)


_FORK_LOCK.register_fork_handlers(_close_pools_before_fork)
