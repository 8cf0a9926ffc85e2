"""Which models are loaded, with stand-ins that only record their coming and going."""

import asyncio
import math
import random

import pytest

from glisk.errors import ModelError
from glisk.server.hosting.residency import Claim, Residency


class House:
    def __init__(self, budget):
        self.residency = Residency(budget)
        self.events = []
        self.sizes = {}
        self.working = []
        self.broken = set()

    def claim(self, name, size=1, keep_alive=math.inf):
        async def host(stay):
            if name in self.broken:
                raise ModelError("broken")
            self.sizes[name] = size
            assert len(self.sizes) == 1 or sum(self.sizes.values()) <= self.residency.budget
            self.events.append(f"+{name}")
            await asyncio.sleep(0)
            stay.loaded.set_result(None)
            await stay.told_to_leave.wait()
            assert name not in self.working
            await asyncio.sleep(0)
            del self.sizes[name]
            self.events.append(f"-{name}")

        return Claim(name, size, keep_alive, host)

    async def use(self, name, until=None, size=1, keep_alive=None):
        async with self.residency.use(self.claim(name, size), keep_alive):
            assert name in self.sizes
            self.working.append(name)
            try:
                await (until.wait() if until else asyncio.sleep(0))
            finally:
                self.working.remove(name)

    async def start(self, name, until=None, **options):
        task = asyncio.create_task(self.use(name, until, **options))
        await settle()
        return task


async def settle():
    for _ in range(20):
        await asyncio.sleep(0)


def test_the_least_recently_used_leaves_first():
    async def run(house):
        for name in "abacb":
            await house.use(name)
        assert house.events == ["+a", "+b", "-b", "+c", "-a", "+b"]

    asyncio.run(run(House(2)))


def test_a_working_model_stays_and_later_requests_starve_nobody():
    async def run(house):
        done = asyncio.Event()
        first = await house.start("a", done)
        waiting = await house.start("b")
        later = await house.start("a")
        assert house.events == ["+a"] and not (waiting.done() or later.done())
        done.set()
        await asyncio.gather(first, waiting, later)
        assert house.events == ["+a", "-a", "+b", "-b", "+a"]

    asyncio.run(run(House(1)))


def test_a_model_that_need_not_leave_goes_on_serving_while_another_waits():
    async def run(house):
        done = asyncio.Event()
        tasks = [await house.start(name, done) for name in "abc"]
        await house.use("b")
        assert house.events == ["+a", "+b"]
        done.set()
        await asyncio.gather(*tasks)

    asyncio.run(run(House(2)))


def test_a_request_that_gives_up_frees_those_behind_it():
    async def run(house):
        first = await house.start("a", asyncio.Event())
        waiting = await house.start("b")
        later = await house.start("a")
        waiting.cancel()
        await later
        assert house.events == ["+a"]
        first.cancel()

    asyncio.run(run(House(1)))


def test_keep_alive_and_dismissal():
    async def run(house):
        await house.use("a", keep_alive=0)
        done = asyncio.Event()
        working = await house.start("b", done)
        house.residency.dismiss("b")
        await settle()
        assert house.events == ["+a", "-a", "+b"] or house.events == ["+a", "+b", "-a"]
        done.set()
        await working
        await settle()
        assert not house.residency.stays

    asyncio.run(run(House(2)))


def test_a_failed_load_reaches_only_its_own_requests_and_is_tried_again():
    async def run(house):
        house.broken.add("a")
        with pytest.raises(ModelError):
            await house.use("a")
        await house.use("b")
        house.broken.clear()
        await house.use("a")
        assert house.events == ["+b", "-b", "+a"]

    asyncio.run(run(House(1)))


@pytest.mark.parametrize("seed", range(20))
def test_random_traffic_keeps_the_budget_and_all_of_it_is_served(seed):
    async def run(house):
        draw = random.Random(seed)
        sizes = {"a": 1, "b": 2, "c": 2, "d": 3, "huge": 9}
        tasks = []
        for _ in range(200):
            name = draw.choice(list(sizes))
            keep_alive = draw.choice([None, None, 0])
            tasks.append(asyncio.create_task(house.use(name, None, sizes[name], keep_alive)))
            for _ in range(draw.randrange(5)):
                await asyncio.sleep(0)
            if draw.random() < 0.1:
                draw.choice(tasks).cancel()
        results = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 20)
        assert not [each for each in results if isinstance(each, Exception)]
        await house.residency.close()
        assert not house.sizes

    asyncio.run(run(House(4)))
