"""Health checks and Prometheus metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from sigmaserve.api.dependencies import ServiceDependency, TenantDependency
from sigmaserve.api.errors import describe_errors
from sigmaserve.metrics import TenantCollector
from sigmaserve.service.outputs.schemas import Health

health_router = APIRouter(prefix="/health", responses=describe_errors(503))
router = APIRouter()


@health_router.get("/live", name="live")
async def check_liveness(service: ServiceDependency) -> Health:
    """Liveness probe: 200 from the moment the port opens, until the server stops trying to restart its workers."""
    service.check_live()
    return Health(status="live")


@health_router.get("", name="health")
@health_router.get("/ready", name="ready")
async def check_readiness(service: ServiceDependency) -> Health:
    """Readiness probe: 200 if warm-up has finished and a worker is healthy, otherwise 503 with the reason."""
    service.check_ready()
    return Health(status="ready")


@router.get("/metrics", name="metrics", responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(service: ServiceDependency, tenant: TenantDependency) -> Response:
    """Return the metrics in Prometheus' text format. A tenant that is not an admin gets only its own series."""
    registry = service.metrics.registry
    return Response(
        generate_latest(registry if tenant.admin else TenantCollector(registry, tenant.name)),
        media_type=CONTENT_TYPE_PLAIN_0_0_4,
    )
