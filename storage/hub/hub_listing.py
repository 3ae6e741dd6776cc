"""The models of an organisation on the Hub."""

from huggingface_hub import HfApi

from .hub_client import hub_errors

LISTING_SECONDS = 600  # the client sets no timeout here, and may itself wait out a five-minute rate limit


def list_repositories(organisation: str) -> dict[str, str]:
    """Each repository's latest commit. All are listed, since one can be made public long after it was last changed."""
    with hub_errors(organisation, f"list of the models of {organisation}"):
        return {model.id: model.sha for model in HfApi().list_models(author=organisation, expand=["sha"]) if model.sha}
