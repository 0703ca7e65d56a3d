"""Hooks on SQLite, whose writes pass through neither ``os.rename`` nor ``os.fsync``."""

import sqlite3
from functools import partial
from pathlib import Path
from unittest import mock


def before_each_commit(action):
    """A patch under which ``action(path)`` is called just before a change to a database lands."""

    class Connection(sqlite3.Connection):
        def commit(self):
            action(Path(self.execute("PRAGMA database_list").fetchone()[2]))
            super().commit()

    return mock.patch.object(sqlite3, "connect", partial(sqlite3.connect, factory=Connection))


def count_steps(work):
    """The instructions that SQLite runs for ``work()``, which grow with the rows it touches."""
    steps, real_connect = [], sqlite3.connect

    def connect(*arguments, **keywords):
        connection = real_connect(*arguments, **keywords)
        connection.set_progress_handler(lambda: steps.append(1), 1)
        return connection

    with mock.patch.object(sqlite3, "connect", connect):
        work()
    return len(steps)
