"""GET /loras and GET /controlnets."""

from fastapi import APIRouter
from pydantic import BaseModel, Field

from sigmaserve.api.dependencies import ServiceDependency, TenantDependency
from sigmaserve.service.adapters.store import AdapterStore
from sigmaserve.tenant import Tenant

router = APIRouter()


class AdapterCard(BaseModel):
    name: str = Field(description="The path in `--lora-dir` or `--controlnet-dir`, without the suffix.")
    size_bytes: int


class LoraList(BaseModel):
    loras: list[AdapterCard]


class ControlNetList(BaseModel):
    controlnets: list[AdapterCard]


@router.get("/loras", name="loras")
async def list_loras(service: ServiceDependency, tenant: TenantDependency) -> LoraList:
    """List the LoRAs that a request may name. A new file needs no restart."""
    return LoraList(loras=await _list_cards(service.loras, tenant))


@router.get("/controlnets", name="controlnets")
async def list_controlnets(service: ServiceDependency, tenant: TenantDependency) -> ControlNetList:
    """List the ControlNets that a request may name. A new one needs no restart."""
    return ControlNetList(controlnets=await _list_cards(service.controlnets, tenant))


async def _list_cards(store: AdapterStore, tenant: Tenant) -> list[AdapterCard]:
    return [AdapterCard(name=name, size_bytes=size) for name, size in (await store.list_sizes(tenant)).items()]
