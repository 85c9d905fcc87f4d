"""Keep AGL's rollouts in PostgreSQL."""

from agl.plugin import hookimpl


@hookimpl
def agl_stores() -> dict[str, str]:
    return dict.fromkeys(("postgresql", "postgres"), "agl_store_postgres._store:PostgresStore")
