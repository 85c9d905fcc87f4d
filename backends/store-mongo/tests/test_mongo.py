import asyncio

import pymongo

from agl.plugin import Resource, load_plugin


async def test_a_write_is_not_acknowledged_before_it_is_in_the_journal(database):
    url, _ = database("mongodb")
    store = load_plugin("store", "mongodb")(url)
    await store.open()
    with pymongo.MongoClient(url) as client:
        pause = ("configureFailPoint", "pauseJournalFlusherBeforeFlush")
        client.admin.command(*pause, mode="alwaysOn")
        try:
            await asyncio.sleep(0.5)  # for a flush that had begun
            write = asyncio.create_task(store.put_resource("run", Resource("llm", "model", "m")))
            acknowledged, _ = await asyncio.wait([write], timeout=1)
        finally:
            client.admin.command(*pause, mode="off")
    await write
    await store.close()
    assert not acknowledged
