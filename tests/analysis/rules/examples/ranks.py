from rank_builder import job
from trace_builder import BODY, MODEL

from buglab.trace import events, ranks
from buglab.trace.experiments import Evidence
from buglab.trace.ranks import Access, Exchange, Subject
from buglab.trace.watch import SET_ORDER


def _update(loop, **forward):
    loop.forward(**forward)
    loop.loss()
    loop.backward()
    loop.step()
    loop.zero_grad()


def _epoch(loop, batches, **sampler):
    fields = {"rank": loop.rank, "replicas": loop.world, "seed": 0, "rows": 16 * batches}
    loop.emit(ranks.SamplerPass, batch_size=8, **fields | sampler)
    loop.emit(events.LoaderPass, length=batches)
    for _ in range(batches):
        loop.emit(events.Batch)
        _update(loop)


def replicas_start_apart(faulty):
    """DDP copies rank 0's weights when it is built, so a load on that rank alone may come first."""

    def train(loop):
        if not faulty and loop.rank == 0:
            loop.emit(events.Checkpoint, action="load")
        loop.wrap()
        if faulty and loop.rank == 0:
            loop.emit(events.Checkpoint, action="load")  # blamed
        loop.set_weights(5.0 if loop.rank == 0 or not faulty else 1.0)
        loop.train_steps(4)

    return job(train)


def replicas_start_apart__with_gradients_averaged_by_hand(faulty):
    """The members of an ensemble start apart too, and average nothing."""

    def train(loop):
        loop.histories[BODY].built_at = loop.here()  # blamed
        loop.set_weights(1.0 + loop.rank)
        for _ in range(4):
            loop.forward()
            loop.backward()
            if faulty:
                loop.all_reduce_gradients()
            loop.step()
            loop.zero_grad()

    return job(train)


def gradients_not_averaged(faulty):
    def train(loop):
        loop.wrap()
        for _ in range(4):
            loop.forward(averages=None if faulty else True)  # blamed
            loop.backward()
            loop.step()
            loop.zero_grad()

    return job(train, world=3)


def gradients_not_averaged__under_no_sync(faulty):
    """Local SGD averages no gradient either, and averages the weights now and then."""

    def train(loop):
        loop.wrap()
        for step in range(6):
            loop.forward(averages=False)  # blamed
            loop.backward()
            loop.step()
            loop.zero_grad()
            if step % 3 == 2 and not faulty:
                loop.collective(values=16)
                loop.set_weights(float(step))

    return job(train)


def gradients_not_averaged__outside_the_wrapper(faulty):
    def train(loop):
        loop.wrap(BODY if faulty else MODEL)  # blamed
        loop.train_steps(4)

    return job(train)


def replicas_drift(faulty):
    def train(loop):
        loop.wrap()
        for _ in range(4):
            loop.forward()
            loop.backward()
            if loop.rank == 0 or not faulty:
                loop.clip(1.0)  # blamed
            loop.step()
            loop.zero_grad()

    return job(train)


def replicas_drift__by_a_scheduler_on_one_rank(faulty):
    def train(loop):
        loop.wrap()
        scheduler = loop.scheduler()
        for _ in range(4):
            loop.train_steps(2)
            if loop.rank == 0 or not faulty:
                loop.scheduler_step(scheduler)  # blamed

    return job(train)


def replicas_drift__by_a_skipped_step(faulty):
    def train(loop):
        loop.wrap()
        for batch in range(6):
            loop.forward()
            loop.backward()
            if batch != 2 or (faulty and loop.rank == 0):
                loop.step()  # blamed
            loop.zero_grad()

    return job(train)


def replicas_drift__by_a_factor_after_an_all_reduce(faulty):
    def train(loop):
        for _ in range(4):
            loop.forward()
            loop.backward()
            loop.all_reduce_gradients()
            loop.scale_gradients(1 / (2 + loop.rank * faulty))  # blamed
            loop.step()
            loop.zero_grad()

    return job(train)


def collectives_mismatched(faulty):
    """A rank with nothing to add may make the same collective from another line."""

    def train(loop):
        loop.wrap()
        loop.train_steps(4)
        if loop.rank == 0:
            loop.collective()  # blamed
        elif not faulty:
            loop.collective()
        loop.collective()

    return job(train)


def optimizer_before_sharding(faulty):
    def train(loop):
        early = loop.optimizer()  # blamed
        loop.wrap(shards=True, replaced=MODEL if faulty else 0)
        loop.trace.events = loop.trace.events[1:]  # the builder's own optimizer
        loop.train_steps(4, optimizer=early)

    return job(train)


def clip_on_shards(faulty):
    def train(loop):
        loop.wrap(shards=True)
        for _ in range(4):
            loop.forward()
            loop.backward()
            loop.scale_gradients(1 / (2 + loop.rank * faulty))  # blamed
            loop.step()
            loop.zero_grad()

    return job(train)


def gradients_misscaled(faulty):
    """The sum is right where each rank has divided its loss by the number of ranks."""

    def train(loop):
        for _ in range(4):
            loop.forward()
            loop.loss(1.0)
            loop.backward(loss=1.0 if faulty else 0.5)
            loop.all_reduce_gradients(factor=1)  # blamed
            loop.step()
            loop.zero_grad()

    return job(train)


def ranks_order_sets_differently(faulty):
    def train(loop):
        loop.wrap()
        line = loop.here()  # blamed
        _update(loop)
        if faulty and loop.rank == 0:
            loop.trace.evidence.append(Evidence(SET_ORDER, line, {}, {"what": "the targets"}))

    return job(train)


def gradients_misscaled__under_adam(faulty):
    """Adam divides the factor out, but a clip does not."""

    def train(loop):
        for _ in range(4):
            loop.forward()
            loop.loss(1.0)
            loop.backward(loss=1.0)
            loop.all_reduce_gradients(factor=1)  # blamed
            if faulty:
                loop.clip(100.0)
            loop.step()
            [*loop.trace.of(events.Update)][-1].settings = events.OptimizerSettings({"eps": ()})
            loop.zero_grad()

    return job(train)


def ranks_share_data(faulty):
    """The stages of a pipeline may be given the same batches."""

    def train(loop):
        loop.wrap() if faulty else loop.collective(Exchange.SEND)
        loop.set_weights(1.0 if faulty else 1.0 + loop.rank)
        loop.emit(events.LoaderPass, length=4)  # blamed
        for batch in range(4):
            loop.emit(events.Batch)
            _update(loop, batch=batch)

    return job(train)


def ranks_share_data__in_another_order(faulty):
    """A sampler pads the last batch with rows that another rank has had."""

    def train(loop):
        loop.wrap()
        own = [*range(loop.rank, 127, 2), 0][:64]
        rows = list(range(64))[:: 1 - 2 * loop.rank] if faulty else own
        loop.emit(events.LoaderPass, length=8)  # blamed
        for start in range(0, 64, 8):
            loop.emit(events.Batch)
            _update(loop, rows=rows[start : start + 8])

    return job(train)


def sampler_epoch_stuck(faulty):
    """A sampler that does not shuffle needs no epoch."""

    def train(loop):
        loop.wrap()
        for _ in range(3):
            loop.emit(ranks.SamplerPass, rank=loop.rank, replicas=2, seed=0 if faulty else None)
            loop.emit(events.LoaderPass, length=2)  # blamed
            for _ in range(2):
                loop.emit(events.Batch)
                _update(loop)

    return job(train)


def samples_left_out(faulty):
    """`drop_last` leaves out less than a batch on each rank."""

    def train(loop):
        loop.wrap()
        _epoch(loop, 4, rows=128 if faulty else 79, built_at=loop.here())  # blamed

    return job(train)


def ranks_share_noise(faulty):
    """Ranks that draw the whole batch and keep a part must draw alike."""

    def train(loop):
        loop.emit(events.Seed, library="torch", value=0)  # blamed
        loop.wrap()
        for step in range(4):
            loop.emit(ranks.Draw, rows=8 if faulty else 16, digest=step)
            _update(loop)

    return job(train)


def ranks_write_one_file(faulty):
    """Files of one name may lie in a folder for each rank."""

    def train(loop):
        loop.wrap()
        loop.train_steps(4)
        loop.emit(ranks.FileAccess, name="last.pt", path=0 if faulty else loop.rank)  # blamed

    return job(train)


def checkpoint_of_one_shard(faulty):
    def train(loop):
        loop.wrap(shards=True)
        loop.train_steps(4)
        if loop.rank == 0 or not faulty:
            loop.emit(ranks.FileAccess, path=loop.rank, holds_shard=True)  # blamed

    return job(train)


def file_loaded_too_early(faulty):
    def train(loop):
        loop.wrap()
        loop.train_steps(4)
        loop.collective(carries=Subject.GRADIENTS, by_wrapper=True)
        if loop.rank == 0:
            loop.emit(ranks.FileAccess, name="last.pt")
        if not faulty:
            loop.collective(Exchange.BARRIER, values=0)
        loop.emit(ranks.FileAccess, access=Access.LOAD, name="last.pt")  # blamed

    return job(train)
