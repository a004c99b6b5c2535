# A fixture: "billing" adds a group to the topic that "orders" makes, and both push as one account to an
# endpoint that is not known until apply, and use one key.

terraform {
  required_providers {
    google = {
      source = "hashicorp/google"
    }
  }
}

variable "instances" {
  type = set(string)
}

resource "terraform_data" "endpoint" {
  input = "https://worker.example"
}

module "bus" {
  source   = "../.."
  for_each = var.instances

  project_id     = "acme"
  project_number = "42"

  topics = {
    events = {
      create       = each.key == "orders"
      kms_key_name = "projects/acme/locations/us/keyRings/r/cryptoKeys/k"

      groups = {
        (each.key) = {
          workers   = ["serviceAccount:worker@acme.iam.gserviceaccount.com"]
          operators = ["group:oncall@example.com"]
          push      = { endpoint = terraform_data.endpoint.output, service_account = "pusher@acme.iam.gserviceaccount.com" }
        }
      }
    }
  }
}
