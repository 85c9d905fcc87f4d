"""Keep AGL's rollouts in MongoDB."""

from agl.plugin import hookimpl


@hookimpl
def agl_stores() -> dict[str, str]:
    return dict.fromkeys(("mongodb", "mongodb+srv"), "agl_store_mongo._store:MongoStore")
