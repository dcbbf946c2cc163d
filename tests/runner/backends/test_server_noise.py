"""`fairveil serve` adds noise to what its actors sum, for a key holder that connects by gRPC."""

from contextlib import chdir

import numpy as np
import pytest

from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.moment_sources import RowMoments
from fairveil.runner.backends.channel import start_server
from fairveil.runner.backends.server import WorkerService
from fairveil.runner.backends.transport import SERVER_NAME
from fairveil.runner.cluster.session import RaySession
from fairveil.runner.config.study import load_study
from fairveil.runner.execution.encrypted_rows import GroupSetup
from fairveil.tasks.multiparty.identity import load_or_generate_identity
from fairveil.tasks.multiparty.key_files import read_public_bundle
from tests.support.ckks import make_random_weights
from tests.support.commands import find_free_port
from tests.support.parties import write_party_files
from tests.support.planning import plan_groups


@pytest.mark.ray
@pytest.mark.slow
def test_server_returns_the_total_of_its_workers_with_the_requested_noise(tmp_path, monkeypatch):
    write_party_files(tmp_path)
    (tmp_path / "records").mkdir()
    bundle = read_public_bundle(tmp_path / "keys/public.key")
    address = f"127.0.0.1:{find_free_port()}"
    overrides = [f"data.cluster={address}", "data.certificate=cluster.crt", "data.encrypted=[]"]
    overrides += ["data.key_holder_epsilon=1", "method.workers=2"]
    request_batch, requested = KeyHolder.request_batch, []

    def record_request(self, weights, batch_index, noise):
        requested.append(noise)
        return request_batch(self, weights, batch_index, noise)

    monkeypatch.setattr(KeyHolder, "request_batch", record_request)
    with chdir(tmp_path), RaySession() as session:
        service = WorkerService(bundle, sorted(tmp_path.glob("*.rows")), session)
        session.start()
        server = start_server(
            address,
            load_or_generate_identity(tmp_path / "cluster.crt", SERVER_NAME),
            bundle.certificate,
            service.get_cluster_info,
            service.execute_request,
            service.count_service,
        )
        try:
            study = load_study(tmp_path / "study.yaml", overrides)
            encryption = plan_groups(study)[0].encryption
            rows, splits = encryption.dataset.source.encrypted_rows, encryption.dataset.splits
            setup = GroupSetup(session, tmp_path / "steps")
            with rows.open_key_holder(splits, encryption.plan, setup) as opened:
                key_holder, weights = opened.with_epoch_count(1), make_random_weights(opened.width)
                first, second = (key_holder.aggregate_batch(weights, 0).products for _ in range(2))
                source = RowMoments(opened.layout, opened.constant, opened.workers)
                exact_sums = source.request_stratum_sums(opened.secret_key, noise_std=0)
        finally:
            server.stop(None)
    assert exact_sums[:, -1].sum() / opened.constant == pytest.approx(1200, abs=0.1)
    differences = (first - second) * np.linalg.norm(weights.w2, axis=1) ** 0.5
    assert differences.std() == pytest.approx(2**0.5 * requested[0].product_std, rel=0.2)
