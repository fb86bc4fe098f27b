"""The lists from which A1111's clients fill their menus. A `filename` or `path` is a name, never a real path."""

from typing import Any

from fastapi import APIRouter

from sigmaserve.api.a1111.samplers import SAMPLERS, SCHEDULERS
from sigmaserve.api.dependencies import ServiceDependency, TenantDependency

router = APIRouter(prefix="/sdapi/v1", tags=["A1111"])

Listing = list[dict[str, Any]]


@router.get("/sd-models")
async def list_checkpoints(service: ServiceDependency, tenant: TenantDependency) -> Listing:
    names = [entry.name for entry in await service.catalog.list_entries(tenant)]
    return [{"title": name, "model_name": name, "filename": name, "hash": None, "sha256": None} for name in names]


@router.get("/loras")
async def list_lora_names(service: ServiceDependency, tenant: TenantDependency) -> Listing:
    names = await service.loras.list_sizes(tenant)
    return [{"name": name, "alias": name, "path": name, "metadata": {}} for name in names]


@router.get("/samplers")
async def list_samplers() -> Listing:
    return [{"name": label, "aliases": sampler.aliases, "options": {}} for label, sampler in SAMPLERS.items()]


@router.get("/schedulers")
async def list_schedulers() -> Listing:
    return [{"name": label.lower().replace(" ", "_"), "label": label, "aliases": None} for label in SCHEDULERS]


@router.get("/upscalers")
async def list_upscalers() -> Listing:
    """Only A1111's entry for no upscaler."""
    return [{"name": "None", "model_name": None, "model_path": None, "model_url": None, "scale": 1}]


@router.get("/latent-upscale-modes", name="latent_upscale_modes")
@router.get("/sd-vae", name="sd_vae")
async def list_nothing() -> Listing:
    """The server has none that a request can select."""
    return []


@router.get("/scripts")
async def list_scripts() -> dict[str, list[str]]:
    """The server runs no scripts."""
    return {"txt2img": [], "img2img": []}
