from tests.integrations.conftest import (  # noqa: F401
    authority,
    bench,
    client,
    closing,
    no_telemetry_or_proxies,
    scheme,
    server,
    trust,
)
